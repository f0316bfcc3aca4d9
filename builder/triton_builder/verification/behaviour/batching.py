"""Checks that Triton may merge a model's requests: no row's answer may depend on the other rows."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from triton_builder.core.axes import dims_in
from triton_builder.core.cases import OTHER_VALUES, SWEEP, Array, Arrays, Case, rows_of
from triton_builder.core.contract import BATCH, Contract, Sizes
from triton_builder.core.errors import CheckError, InputError
from triton_builder.sources.reference import ModelReference
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.system.large_arrays import pieces, stored_copy, writable_copy
from triton_builder.verification.cases.coverage import Mixture
from triton_builder.verification.judging import Mismatch, Standard, compare

AMPLIFICATIONS = (1000, 30, 1)  # each is tried if the model refuses the one before
ROW_TOLERANCE = DEFAULT_TOLERANCE["fp32"]  # at any precision, since the other rows do not change a row's rounding


def for_rows(standard: Standard) -> Standard:
    """Returns what a row's answer is held to beside other rows, against its answer alone."""
    return dataclasses.replace(
        standard, limit=min(standard.limit, ROW_TOLERANCE), scales={}, criteria={}, by_norm=(), accepted=None
    )


def why_unbatchable(
    contract: Contract,
    cases: Sequence[Case],
    run: Callable[[Arrays, Sizes], Arrays],
    standard: Standard,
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
        if reason := _why_rows_differ(case, rows, alone, standard):
            return reason
    return None


def why_neighbours_matter(
    reference: ModelReference, example: Case, run: Callable[[Arrays], Arrays], standard: Standard
) -> str | None:
    """Returns a reason if the first rows' answer changes beside other rows, in PyTorch or in an artifact.

    A statistic of the whole batch, such as a clamped maximum, may show only beside much larger values.
    """
    rows, refusal = slice(reference.dims[BATCH].min), ""
    usual = dataclasses.replace(example, outputs=run(example.inputs))
    for amplification in AMPLIFICATIONS:
        try:
            outputs = run(_beside_louder_rows(reference, example, rows, amplification))
        except (CheckError, InputError) as error:
            refusal = error.message.splitlines()[0]
        else:
            return _why_rows_differ(usual, rows, rows_of(outputs, rows), for_rows(standard))
    return f"it could not be run beside other rows, so they may meet ({refusal})"


def _beside_louder_rows(reference: ModelReference, example: Case, rows: slice, amplification: float) -> Arrays:
    inputs, others = {}, reference.inputs_at(example.sizes)
    for name, array in example.inputs.items():
        declared = reference.model.inputs[name]
        rest = others[name] if others[name].shape == array.shape else array
        if array.dtype.kind == "f" and not declared.mask and amplification > 1:
            bounds = declared.range_at(example.sizes) or (-amplification, amplification)
            for (piece,) in pieces(rest := writable_copy(rest)):
                piece[:] = np.clip(piece.astype(np.float64) * amplification, *bounds)
        inputs[name] = stored_copy(np.concatenate([array[rows], rest[rows.stop :]]))
    return inputs


def why_special_rows_matter(mixtures: Sequence[Mixture], standard: Standard) -> str | None:
    """Returns a reason if PyTorch answers a request differently alone and in a mixture."""
    for mixture in mixtures:
        for index, part in enumerate(mixture.parts):
            rows = slice(index * part.sizes[BATCH], (index + 1) * part.sizes[BATCH])
            if reason := _why_rows_differ(mixture.merged, rows, part.outputs, for_rows(standard)):
                return f"with {part.values}, {reason}" if part.values else f"beside other values, {reason}"
    return None


def why_special_neighbours_matter(
    mixtures: Sequence[Mixture], run: Callable[[Arrays], Arrays], standard: Standard
) -> str | None:
    """Returns a reason if an artifact answers an ordinary request differently beside special values.

    Both batches have one size, since at a low precision another size may round otherwise.
    """
    # Consecutive mixtures mostly have the same ordinary request and size, and so share the batch of its copies.
    for _, alike in itertools.groupby(mixtures, key=lambda mixture: (id(mixture.parts[0]), len(mixture.parts))):
        group = list(alike)
        usual, count = group[0].parts[0], len(group[0].parts)
        rows = slice(usual.sizes[BATCH])
        copies = {name: np.concatenate([array] * count) for name, array in usual.inputs.items()}
        among_copies = Case(group[0].merged.sizes, copies, run(copies))
        for mixture in group:
            among_special = rows_of(run(mixture.merged.inputs), rows)
            if reason := _why_rows_differ(among_copies, rows, among_special, for_rows(standard)):
                return f"beside special values, {reason}"
    return None


def _why_rows_differ(case: Case, rows: slice, rerun: Arrays, standard: Standard) -> str | None:
    reason = "a row's answer depends on the other rows"
    for name, array in rerun.items():
        if array.shape != case.outputs[name][rows].shape:
            return f"{reason} (output '{name}' changes its shape)"
    try:
        compare(_with_rows(case.outputs, rows, rerun), case, standard)
    except Mismatch as mismatch:
        return f"{reason} ({mismatch})"
    return None


def _with_rows(outputs: Arrays, rows: slice, replacements: Mapping[str, Array]) -> Arrays:
    """Returns the outputs with some rows replaced.

    Errors are then relative to the whole output, since one row may be near zero.
    """
    patched = {name: writable_copy(array) for name, array in outputs.items()}
    for name, array in replacements.items():
        patched[name][rows] = array
    return patched
