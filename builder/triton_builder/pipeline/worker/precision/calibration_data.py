"""Reads a model's calibration data, and holds a part of it back for the check."""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from triton_builder.core.cases import SAMPLE, Arrays, Case, at_least_1d, rows_of
from triton_builder.core.contract import BATCH, Contract
from triton_builder.core.errors import InputError, at
from triton_builder.pipeline.worker.task_cases import inputs_through
from triton_builder.sources.eager.tensor_files import SUFFIXES
from triton_builder.sources.reference import ModelReference
from triton_builder.system.digests import digest_of
from triton_builder.system.row_files import Data, files_in
from triton_builder.verification.cases.recorded import read_request, sizes_of
from triton_builder.verification.cases.stretching import stretched_samples
from triton_builder.verification.survey import Calibration, Survey, corners_of

log = logging.getLogger(__name__)

MOST_SAMPLES, HELD_OUT_EVERY = 1000, 3
FEWEST_CHECKED = 10  # fewer samples say little about the next one
Samples = dict[str, list[Arrays]]  # by file or line


def with_calibration(survey: Survey) -> tuple[Survey, list[Arrays]]:
    """Returns the survey with the cases that are held out, and the inputs to calibrate on."""
    reference, written = survey.reference, str(survey.reference.model.calibration)
    log.info("%s: reading its calibration data", reference.name)
    with at(f"calibration: {written}"):
        read = _distinct(_read(reference, survey.contract, reference.project.path(written)), survey.contract)
        samples = _not_yet_checked(read, survey)
        held_out = dict(list(samples.items())[1::HELD_OUT_EVERY])
        recorded_rows = sum(len(_rows(case.inputs, survey.contract)) for case in survey.recorded)
        if len(held_out) + recorded_rows < FEWEST_CHECKED:
            raise InputError(
                f"too few different samples: {len(samples)}, which leaves {len(held_out)} to check the model on",
                f"Give at least {FEWEST_CHECKED * HELD_OUT_EVERY}, and better a few hundred. A third is held out.",
            )
    cases = [_case(survey, name, inputs) for name, calls in held_out.items() for inputs in calls]
    calibration = Calibration(len(samples) - len(held_out), cases, _stretched(survey, [*cases, *survey.recorded]))
    note = f"Calibrated on {calibration.count} samples of {Path(written).name}, and checked on {len(held_out)} others."
    if len(read) == MOST_SAMPLES:
        note += f" Only its first {MOST_SAMPLES} were read."
    batches = [at_least_1d(inputs) for name, calls in samples.items() if name not in held_out for inputs in calls]
    return dataclasses.replace(survey, calibration=calibration, notes=[*survey.notes, note]), batches


def _not_yet_checked(read: Samples, survey: Survey) -> Samples:
    """Leaves out the samples that are cases already, since nothing may be checked on what it was calibrated on."""
    if not read:
        raise InputError(
            "it holds no samples", f"Give {' or '.join(SUFFIXES)} files, or a task's texts, images or audio."
        )
    cases = (*survey.recorded, *survey.task_samples)
    checked = {_digest([row]) for case in cases for row in _rows(case.inputs, survey.contract)}
    samples = {name: calls for name, calls in read.items() if _digest(calls) not in checked}
    if not samples:
        raise InputError(
            "all of it is among the 'examples' too, and nothing is checked on what it was calibrated on",
            "Give it under 'calibration' alone; a third is then held back for the check.",
        )
    return samples


def _case(survey: Survey, name: str, inputs: Arrays) -> Case:
    sizes = sizes_of(inputs, survey.contract)
    return Case(sizes, inputs, survey.reference.run(inputs, sizes), f"{SAMPLE}{name}, held out")


def _stretched(survey: Survey, held_out: Sequence[Case]) -> list[Case]:
    """Returns the held-out values at each corner of the dims, and in a full batch at their own sizes."""
    reference = survey.reference
    wanted = corners_of(reference)
    if BATCH in reference.dims:
        wanted.append(reference.nearest(held_out[0].sizes | {BATCH: reference.dims[BATCH].max}))
    distinct = [sizes for index, sizes in enumerate(wanted) if sizes not in wanted[:index]]
    cases = (stretched_samples(reference, held_out, reference.case_at(sizes)) for sizes in distinct)
    return [case for case in cases if case]


def _read(reference: ModelReference, contract: Contract, data: Path) -> Iterator[tuple[str, list[Arrays]]]:
    files = files_in(data) if data.is_dir() else {data.name: data}
    if tensors := {name: file for name, file in files.items() if file.suffix.lower() in SUFFIXES}:
        for name, file in tensors.items():
            with at(name) if data.is_dir() else contextlib.nullcontext():
                rows = _rows(read_request(file, contract, reference.initial_state), contract)
            for number, row in enumerate(rows, 1):
                if not data.is_dir():
                    yield f"row {number}", [row]
                else:
                    yield f"{name}, row {number}" if len(rows) > 1 else name, [row]
    elif files:
        yield from _through_task(reference, data)


def _through_task(reference: ModelReference, data: Path) -> Iterator[tuple[str, list[Arrays]]]:
    project = reference.project
    task = project.task_over(reference.name)
    if task is None:
        raise InputError(
            f"it holds no {' or '.join(SUFFIXES)} file, and no task calls this model to read texts, images or audio"
        )
    names = project.inputs_of_task(task)
    taken = [*names, "prompt_name", "language", *(["messages"] if "text_input" in names else [])]
    read = Data(data, reference.model.calibration_column).rows(names[-1], taken)
    rows = {}
    for place, row in itertools.islice(read, MOST_SAMPLES):
        if missing := [name for name in names[:-1] if name not in row]:
            raise InputError(f"{place} lacks '{missing[0]}'", f"Give a table with the columns {' and '.join(names)}.")
        if any(isinstance(value, list) for value in row.values()):
            raise InputError(f"{place} holds a list", "Give one text for each sample.")
        rows[place] = {name: _as_bytes(value) for name, value in row.items()}
    yield from inputs_through(task, reference, rows)


def _as_bytes(value: object) -> bytes:
    return value.read_bytes() if isinstance(value, Path) else str(value).encode()


def _distinct(samples: Iterator[tuple[str, list[Arrays]]], contract: Contract) -> Samples:
    """A sample that stood on both sides would be checked on what it calibrated."""
    found: dict[str, tuple[str, list[Arrays]]] = {}
    for name, calls in itertools.islice(samples, MOST_SAMPLES):
        with at(name):
            for inputs in calls:
                sizes_of(inputs, contract)
                for tensor, array in inputs.items():
                    if not np.isfinite(array).all():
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


def _digest(calls: Sequence[Arrays]) -> str:
    return digest_of(
        [
            {name: [array.shape, hashlib.sha256(array.tobytes()).hexdigest()] for name, array in sorted(one.items())}
            for one in calls
        ]
    )
