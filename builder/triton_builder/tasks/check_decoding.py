"""Writes and checks a task that runs a decoding loop."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import InputError
from triton_builder.core.manifest import gatherer_of
from triton_builder.tasks.check_generate import compare_texts
from triton_builder.tasks.check_transcribe import compare_transcripts
from triton_builder.tasks.decoder_files import write_task
from triton_builder.tasks.folder import write_runtime
from triton_builder.tasks.local_decoding import LocalTask
from triton_builder.tasks.original import Original
from triton_builder.tasks.outcome import Compared
from triton_builder.tasks.runtime.generate import Generate
from triton_builder.tasks.runtime.transcribe import Transcribe
from triton_builder.tasks.signatures import DECODING

KINDS = {"generate": (Generate, compare_texts), "transcribe": (Transcribe, compare_transcripts)}


def local_decoding_task(original: Original, folder: Path) -> Callable[[Arrays], Arrays]:
    return _written(original, folder).answer


def _written(original: Original, folder: Path) -> LocalTask:
    task = KINDS[kind := original.project.kind_of_task(original.name)][0]
    write_runtime(folder, task)
    write_task(original, kind, folder)
    return LocalTask(original, task, folder)


def check_decoding(original: Original, folder: Path) -> tuple[list[Compared], dict[str, Any]]:
    """Returns the comparisons, and the fields of the evidence that are its own."""
    project, name, decoder = original.project, original.name, original.task.model
    kind, local, notes = project.kind_of_task(name), _written(original, folder), []
    compared = list(KINDS[kind][1](original, local))
    if all(one.is_private for one in compared):
        raise InputError("its dims leave no room for a prompt", "Raise the max of the decoder's 'past'.")
    if (beams := getattr(original.generation, "num_beams", None) or 1) > 1:
        notes.append(f"Its generation config asks for {beams} beams, and a task keeps one.")
    if not local.task.settings["decoding"]["takes_padding"]:
        notes.append("Its decoder takes no padding, so only texts at the same position share a step.")
    return compared, {
        "contract": DECODING[kind],
        "decoupled": kind == "generate",
        "calls": [decoder, *(one for one in project.needs(name) if one != decoder), gatherer_of(name)],
        "notes": notes,
    }
