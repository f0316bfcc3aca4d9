"""Reads a model's calibration data, and holds a part of it back for the check."""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from triton_builder.core.cases import SAMPLE, Arrays, Case, at_least_1d, rows_of, stacked
from triton_builder.core.contract import BATCH, Contract, corners
from triton_builder.core.errors import InputError, at
from triton_builder.pipeline.worker.task_cases import inputs_through
from triton_builder.sources.eager.tensor_files import SUFFIXES
from triton_builder.sources.reference import ModelReference
from triton_builder.system.digests import digest_of
from triton_builder.system.row_files import rows_in
from triton_builder.verification.recorded import read_request, sizes_of
from triton_builder.verification.survey import Survey

log = logging.getLogger(__name__)

MOST_SAMPLES, HELD_OUT_EVERY = 1000, 3
GENERATED_SAMPLES, FIRST_DRAW = 32, 5000  # apart from the draws that are checked
ON_NOISE = (
    "Calibrated on generated examples, which are noise unless 'examples' makes them. Real inputs may be clipped: give "
    "it 'calibration'."
)
Samples = dict[str, list[Arrays]]  # by file or line


def with_calibration(survey: Survey) -> tuple[Survey, list[Arrays]]:
    """Returns the survey with the cases that are held out, and the inputs to calibrate on."""
    reference, written = survey.reference, survey.reference.model.calibration
    if written is None:
        sizes = reference.nearest(corners(reference.dims)[1])
        batches = [at_least_1d(reference.inputs_at(sizes, FIRST_DRAW + draw)) for draw in range(GENERATED_SAMPLES)]
        return dataclasses.replace(survey, calibrated_on=0, notes=[*survey.notes, ON_NOISE]), batches
    log.info("%s: reading its calibration data", reference.name)
    with at(f"calibration: {written}"):
        read = _distinct(_read(reference, survey.contract, reference.project.path(written)), survey.contract)
        if not read:
            raise InputError(
                "it holds no samples", f"Give {' or '.join(SUFFIXES)} files, or a task's texts, images or audio."
            )
        recorded = [case for case in survey.unusual if case.is_recorded]
        checked = {
            _digest([row]) for case in (*recorded, *survey.further) for row in _rows(case.inputs, survey.contract)
        }
        if not (samples := {name: calls for name, calls in read.items() if _digest(calls) not in checked}):
            raise InputError(
                "all of it is among the 'examples' too, and nothing is checked on what it was calibrated on",
                "Give it under 'calibration' alone; a third is then held back for the check.",
            )

    def case(name: str, inputs: Arrays) -> Case:
        sizes = sizes_of(inputs, survey.contract)
        return Case(sizes, inputs, reference.run(inputs, sizes), f"{SAMPLE}{name}, held out")

    held = dict(list(samples.items())[1::HELD_OUT_EVERY])
    cases, count = [case(name, one) for name, calls in held.items() for one in calls], len(samples) - len(held)
    note = f"Calibrated on {count} samples of {Path(written).name}"
    note += f", and checked on {len(held)} others." if held else ", which left none to check on."
    note += f" Only its first {MOST_SAMPLES} were read." if len(read) == MOST_SAMPLES else ""
    changed = dataclasses.replace(
        survey,
        calibrated_on=count,
        held_out=cases if cases or recorded else None,
        further=[*survey.further, *(case("batch", one) for one in _merged([one.inputs for one in cases], survey))],
        notes=[*survey.notes, note],
    )
    return changed, [at_least_1d(one) for name, calls in samples.items() if name not in held for one in calls]


def _read(reference: ModelReference, contract: Contract, data: Path) -> Iterator[tuple[str, list[Arrays]]]:
    files = {name: Path(str(row["image"])) for name, row in rows_in(data, "image")}
    if tensors := {name: file for name, file in files.items() if file.suffix.lower() in SUFFIXES}:
        for name, file in tensors.items():
            places = [name] if data.is_dir() else []
            with at(name) if places else contextlib.nullcontext():
                rows = _rows(read_request(file, contract, reference.initial_state), contract)
            for number, row in enumerate(rows, 1):
                yield ", ".join(places + ([f"row {number}"] if rows[1:] or not places else [])), [row]
    elif files:
        yield from _through_task(reference, data)


def _through_task(reference: ModelReference, data: Path) -> Iterator[tuple[str, list[Arrays]]]:
    if (task := (project := reference.project).task_over(reference.name)) is None:
        raise InputError(
            f"it holds no {' or '.join(SUFFIXES)} file, and no task calls this model to read texts, images or audio"
        )
    kind = project.kind_of_task(task)
    names = (
        ["text_input"] if kind == "generate" else [*(["query"] if kind == "rerank" else []), project.modality_of(task)]
    )
    rows = {}
    for place, row in itertools.islice(rows_in(data, names[-1]), MOST_SAMPLES):
        if missing := [name for name in names if name not in row]:
            raise InputError(
                f"{place} lacks '{missing[0]}'", f"Give a .jsonl file with {' and '.join(names)} on each line."
            )
        rows[place] = _as_bytes(row, [*names, "prompt_name", "language"])
    yield from inputs_through(task, reference, rows)


def _as_bytes(row: Mapping[str, object], names: Sequence[str]) -> dict[str, bytes]:
    return {
        name: one.read_bytes() if isinstance(one, Path) else str(one).encode()
        for name, one in row.items()
        if name in names
    }


def _distinct(samples: Iterator[tuple[str, list[Arrays]]], contract: Contract) -> Samples:
    """A sample that stood on both sides would be checked on what it calibrated."""
    found: dict[str, tuple[str, list[Arrays]]] = {}
    for name, calls in itertools.islice(samples, MOST_SAMPLES):
        with at(name):
            for inputs in calls:
                sizes_of(inputs, contract)
                for tensor in [tensor for tensor, array in inputs.items() if not np.isfinite(array).all()]:
                    raise InputError(f"'{tensor}' holds NaN or infinite values")
        found.setdefault(_digest(calls), (name, calls))
    return dict(found.values())


def _rows(inputs: Arrays, contract: Contract) -> list[Arrays]:
    """Splits a file's rows into requests, so that it may hold more than the largest batch."""
    counts = {array.shape[:1] for array in inputs.values()}
    if len(counts) > 1 or any(tensor.shape[:1] != (BATCH,) for tensor in contract.inputs) or counts == {()}:
        return [inputs]
    fewest = contract.dims[BATCH].min
    return [rows_of(inputs, slice(start, start + fewest)) for start in range(0, counts.pop()[0] - fewest + 1, fewest)]


def _merged(requests: Sequence[Arrays], survey: Survey) -> list[Arrays]:
    """Returns one batch of the largest size, from the requests that have the first one's shapes."""
    if survey.unbatchable or not requests:
        return []
    dim = survey.contract.dims[BATCH]
    alike = [one for one in requests if all(one[name].shape == array.shape for name, array in requests[0].items())]
    rows = list(itertools.islice(itertools.cycle(alike), dim.max // len(next(iter(alike[0].values())))))
    return [stacked(rows)] if rows[1:] else []


def _digest(calls: Sequence[Arrays]) -> str:
    return digest_of(
        [
            {name: [array.shape, hashlib.sha256(array.tobytes()).hexdigest()] for name, array in sorted(one.items())}
            for one in calls
        ]
    )
