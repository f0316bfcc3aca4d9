"""Runs a task on the user's texts or files, and keeps the tensors that one of its models gets."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import InputError, at
from triton_builder.tasks.kinds import written_task
from triton_builder.tasks.reference import LibraryReference
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.tensors import one_row

CALLS_PER_ROW = 4  # of a decoder, for a row of calibration data


def inputs_for(
    reference: LibraryReference, model: str, rows: Mapping[str, Row] | None
) -> Iterator[tuple[str, list[Arrays]]]:
    """Yields each row's name, with the inputs of its calls. The default is the task's samples."""
    calls: list[Arrays] = []
    with tempfile.TemporaryDirectory() as folder:
        version = Path(folder, "1")  # a task also writes beside its version's folder
        version.mkdir()
        builder = written_task(reference, version)
        known = {tensor.name for tensor in builder.contract.inputs}
        chosen = builder.rows_to_check_on() if rows is None else rows
        reference.listeners.append(lambda called, inputs: calls.append(dict(inputs)) if called == model else None)
        for name, row in chosen.items():
            calls.clear()
            with at(name):
                sent = {key: value for key, value in row.items() if key in known}
                sent = sent if rows is None else builder.for_calibration(sent)
                builder.answer(one_row(sent, builder.contract.inputs))
                if not calls:
                    raise InputError(f"it causes no call to {model}")
            stride = 1 if rows is None else math.ceil(len(calls) / CALLS_PER_ROW)
            yield name, calls[::stride]
