"""Runs a task on the user's texts or files, and keeps the tensors that one of its models gets."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from triton_builder.core.cases import Array, Arrays, as_bytes
from triton_builder.core.errors import InputError, at
from triton_builder.tasks.check_decoding import local_decoding_task
from triton_builder.tasks.check_unary import MODALITIES, local_unary_task
from triton_builder.tasks.original import Original

CALLS_PER_ROW, NEW_TOKENS = 4, 16  # of a decoder


def own_samples(original: Original) -> dict[str, Mapping[str, bytes]]:
    """Returns the rows that a unary task is checked on."""
    modality = MODALITIES[original.project.modality_of(original.name)](original)
    usual, unusual = modality.samples()
    return {**usual, **unusual, **modality.examples()}


def inputs_for(
    original: Original, model: str, rows: Mapping[str, Mapping[str, bytes]]
) -> Iterator[tuple[str, list[Arrays]]]:
    """Yields each row's name, with the inputs of the calls that it causes."""
    project, calls = original.project, list[Arrays]()
    with tempfile.TemporaryDirectory() as folder:
        make = local_decoding_task if project.decodes(original.name) else local_unary_task
        answer = make(original, Path(folder))
        limit: dict[str, Array] = (
            {"max_tokens": np.array([[NEW_TOKENS]], np.int32)}
            if project.kind_of_task(original.name) == "generate"
            else {}
        )
        original.listeners.append(lambda called, inputs: calls.append(dict(inputs)) if called == model else None)
        for name, row in rows.items():
            calls.clear()
            with at(name):
                answer({key: as_bytes([[value]]) for key, value in row.items()} | limit)
                if not calls:
                    raise InputError(f"it causes no call to {model}")
            yield name, calls[:: -(-len(calls) // CALLS_PER_ROW)]
