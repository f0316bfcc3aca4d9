"""Writes a task's files, and checks them against transformers with eager PyTorch behind their calls."""

import logging
import math
from pathlib import Path
from typing import Any

import onnxruntime

from triton_builder.core.cases import Case
from triton_builder.core.errors import InputError
from triton_builder.core.evidence import Check, Evidence
from triton_builder.core.manifest import gatherer_of
from triton_builder.sources.reference import Reference
from triton_builder.spec.project import Project
from triton_builder.tasks.check_generate import compare_texts
from triton_builder.tasks.check_transcribe import compare_transcripts
from triton_builder.tasks.files import write_task
from triton_builder.tasks.local import LocalTask
from triton_builder.tasks.original import Original
from triton_builder.tasks.runtime.generate import Generate
from triton_builder.tasks.runtime.transcribe import Transcribe
from triton_builder.tasks.signatures import CONTRACTS, REQUIREMENTS

log = logging.getLogger(__name__)

KINDS = {"generate": (Generate, compare_texts), "transcribe": (Transcribe, compare_transcripts)}


def check_task(
    project: Project, reference: Reference, name: str, folder: Path, provenance: dict[str, Any]
) -> tuple[Evidence, list[Case]]:
    """Returns the evidence and the cases to record. `provenance` has the weights and tools."""
    log.info("%s: comparing it with transformers", name)
    original, kind, tolerance = Original(project, reference, name), project.kind_of_task(name), project.tolerance(name)
    write_task(original, kind, folder)
    task, compare = KINDS[kind]
    local = LocalTask(original, task, folder)
    compared = list(compare(original, local))
    if not (public := [one for one in compared if not one.is_private]):
        raise InputError("its dims leave no room for a prompt", "Raise the max of the decoder's 'past'.")
    certain, notes = [one.case for one in public if one.is_certain], []
    if tied := [one.case.why for one in compared if not one.is_certain]:
        notes.append(f"A tie between two tokens decides the text, so it was not compared, for: {'; '.join(tied)}.")
    if (beams := getattr(original.generation, "num_beams", None) or 1) > 1:
        notes.append(f"Its generation config asks for {beams} beams, and a task keeps one.")
    if not local.task.settings["decoding"]["takes_padding"]:
        notes.append("Its decoder takes no padding, so only texts at the same position share a step.")
    contract, decoder = CONTRACTS[kind], project.spec.tasks[name].model
    text = contract.outputs[0].name
    evidence = Evidence(
        format="python",
        platform="python",
        level="checked" if certain else "compiled",
        task=kind,
        decoupled=kind == "generate",
        contract=contract,
        tolerance=tolerance,
        tolerances=(tolerance, math.nextafter(tolerance, 1)),  # it decides what counts as a tie
        checks=[
            Check(sizes=one.case.sizes, why=one.case.why, errors={text: 0, **one.errors})
            for one in compared
            if one.is_certain
        ],
        random_outputs=[] if certain else [text],
        calls=[decoder, *(one for one in project.needs(name) if one != decoder), gatherer_of(name)],
        requirements=REQUIREMENTS[kind],
        notes=notes,
        weights=provenance["weights"],
        tools=provenance["tools"] | {"onnxruntime": onnxruntime.__version__},
    )
    return evidence, certain or [one.case for one in public]
