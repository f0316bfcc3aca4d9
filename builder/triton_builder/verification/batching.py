"""Checks that Triton may merge a model's requests: no row's answer may depend on the other rows."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from triton_builder.core.axes import dims_in
from triton_builder.core.cases import OTHER_VALUES, SWEEP, Array, Arrays, Case, rows_of
from triton_builder.core.contract import BATCH, Contract, Sizes
from triton_builder.core.errors import CheckError, InputError
from triton_builder.sources.reference import ModelReference
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.system.large_arrays import pieces, stored_copy, writable_copy
from triton_builder.verification.compare import Mismatch
from triton_builder.verification.rounding import is_rounding
from triton_builder.verification.tolerance import Tolerance

AMPLIFICATION = 1000
ROW_TOLERANCE = DEFAULT_TOLERANCE["fp32"]  # at any precision, since the other rows do not change a row's rounding


@dataclass(frozen=True)
class Mixture:
    """Special or recorded requests, merged behind an ordinary one as Triton would merge them."""

    merged: Case
    parts: Sequence[Case]


def why_unbatchable(
    contract: Contract,
    cases: Sequence[Case],
    run: Callable[[Arrays, Sizes], Arrays],
    tolerance: Tolerance,
    at_most: float = ROW_TOLERANCE,
) -> str | None:
    """Returns why Triton must not batch the model, or None if it may.

    Triton joins requests along axis 0 and splits the outputs along it, whatever that axis means to the model.
    """
    if BATCH not in contract.dims:
        return f"no input has the dim '{BATCH}'"
    for tensor in contract.tensors:
        if tensor.shape[:1] != (BATCH,) or any(BATCH in dims_in(axis) for axis in tensor.shape[1:]):
            return f"'{tensor.name}' has the shape {list(tensor.shape)}, and only its first axis may be the batch"
    fewest = contract.dims[BATCH].min
    multi_row = [case for case in cases if case.sizes[BATCH] > fewest and case.why != SWEEP]
    # The usual batch and the fullest: rows may meet only in a large one.
    chosen = multi_row[:1] + sorted(multi_row, key=lambda case: (-case.sizes[BATCH], case.bytes))[:1]
    chosen += [case for case in multi_row if case.why == OTHER_VALUES or case.is_recorded]
    for case, rows in itertools.product(chosen, (slice(fewest), slice(-fewest, None))):
        alone = run(rows_of(case.inputs, rows), case.sizes | {BATCH: fewest})
        if reason := why_rows_differ(case.outputs, rows, alone, tolerance, at_most):
            return reason
    return None


def why_neighbours_matter(
    reference: ModelReference, example: Case, run: Callable[[Arrays], Arrays], tolerance: Tolerance
) -> str | None:
    """Returns a reason if the first rows' answer changes beside other rows, in PyTorch or in an artifact.

    A statistic of the whole batch, such as a clamped maximum, may show only beside much larger values.
    """
    rows, inputs = slice(reference.dims[BATCH].min), {}
    others = reference.inputs_at(example.sizes)
    for name, array in example.inputs.items():
        declared, rest = reference.model.inputs[name], (others[name] if others[name].shape == array.shape else array)
        if array.dtype.kind == "f" and not declared.mask:
            bounds = declared.range_at(example.sizes) or (-AMPLIFICATION, AMPLIFICATION)
            for (piece,) in pieces(rest := writable_copy(rest)):
                piece[:] = np.clip(piece.astype(np.float64) * AMPLIFICATION, *bounds)
        inputs[name] = stored_copy(np.concatenate([array[rows], rest[rows.stop :]]))
    try:
        usual, outputs = run(example.inputs), run(inputs)
    except (CheckError, InputError):  # the model refuses such values
        return None
    return why_rows_differ(usual, rows, rows_of(outputs, rows), tolerance)


def why_special_rows_matter(reference: ModelReference, mixtures: Sequence[Mixture], tolerance: Tolerance) -> str | None:
    """Returns a reason if PyTorch answers a request differently alone and in a mixture."""
    for mixture in mixtures:
        together = mixture.merged.outputs
        for index, part in enumerate(mixture.parts):
            rows = slice(index * part.sizes[BATCH], (index + 1) * part.sizes[BATCH])
            try:
                tolerance.compare(
                    _with_rows(together, rows, part.outputs), together, at_most=ROW_TOLERANCE, special=True
                )
            except Mismatch as mismatch:
                if not is_rounding(reference, part, mismatch, tolerance, "fp32"):
                    values = f"with {part.values}" if part.values else "beside other values"
                    return f"{values}, a row's answer depends on the other rows ({mismatch})"
    return None


def why_special_neighbours_matter(
    mixtures: Sequence[Mixture], run: Callable[[Arrays], Arrays], tolerance: Tolerance
) -> str | None:
    """Returns a reason if an artifact answers an ordinary request differently beside special values.

    Both batches have one size, since at a low precision another size may round otherwise.
    """
    for mixture in mixtures:
        usual, rows = mixture.parts[0], slice(mixture.parts[0].sizes[BATCH])
        copies = {name: np.concatenate([array] * len(mixture.parts)) for name, array in usual.inputs.items()}
        if reason := why_rows_differ(run(copies), rows, rows_of(run(mixture.merged.inputs), rows), tolerance):
            return f"beside special values, {reason}"
    return None


def why_rows_differ(
    outputs: Arrays, rows: slice, rerun: Arrays, tolerance: Tolerance, at_most: float = ROW_TOLERANCE
) -> str | None:
    try:
        tolerance.compare(_with_rows(outputs, rows, rerun), outputs, at_most=at_most, scaled=False)
    except Mismatch as mismatch:
        return f"a row's answer depends on the other rows ({mismatch})"
    return None


def _with_rows(outputs: Arrays, rows: slice, replacements: Mapping[str, Array]) -> Arrays:
    """Returns the outputs with some rows replaced.

    Errors are then relative to the whole output, since one row may be near zero.
    """
    patched = {name: writable_copy(array) for name, array in outputs.items()}
    for name, array in replacements.items():
        if array.shape != patched[name][rows].shape:
            raise Mismatch(f"output '{name}' changes its shape")
        patched[name][rows] = array
    return patched
