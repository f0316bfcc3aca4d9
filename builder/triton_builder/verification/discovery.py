"""Reads a model's contract off its cases."""

import itertools
import typing
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from triton_builder.core.cases import OTHER_VALUES, SWEEP, Array, Arrays, Case, dtype_name, rows_of
from triton_builder.core.contract import BATCH, Contract, Dim, DType, Sizes, Tensor, describe
from triton_builder.core.errors import CheckError, InputError
from triton_builder.verification.compare import Mismatch, compare


def discover_contract(dims: dict[str, Dim], cases: Sequence[Case]) -> Contract:
    first = cases[0]
    if shared := sorted(first.inputs.keys() & first.outputs.keys()):
        raise InputError(f"'{shared[0]}' names both an input and an output", "Rename one with 'inputs' or 'outputs'.")
    for case in cases:
        if _kinds(case.outputs) != _kinds(first.outputs):
            raise CheckError(
                f"it returns {_kinds(first.outputs)} at {describe(first.sizes)}, "
                f"but {_kinds(case.outputs)} at {describe(case.sizes)}",
                "Triton needs the same names, dtypes and ranks at every size. Look for a squeeze() without an axis.",
            )
        for name, array in case.outputs.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise CheckError(
                    f"the model itself gives NaN in output '{name}' at {describe(case.sizes)}",
                    "Check the weights, and give each input a 'range' that the model is defined on.",
                )
    sizes = [case.sizes for case in cases]
    return Contract(
        dims=dims,
        inputs=tuple(_tensor(name, [case.inputs[name] for case in cases], sizes) for name in first.inputs),
        outputs=tuple(_tensor(name, [case.outputs[name] for case in cases], sizes) for name in first.outputs),
    )


def _kinds(arrays: Arrays) -> str:
    return ", ".join(f"{name} ({array.dtype}, rank {array.ndim})" for name, array in arrays.items())


def _tensor(name: str, arrays: Sequence[Array], sizes: Sequence[Sizes]) -> Tensor:
    if (dtype := dtype_name(arrays[0])) not in typing.get_args(DType):
        raise InputError(f"'{name}' is {dtype}, which Triton cannot carry")
    shape: list[int | str] = []
    for axis in range(arrays[0].ndim):
        lengths = [array.shape[axis] for array in arrays]
        followed = [dim for dim in sizes[0] if lengths == [size[dim] for size in sizes]]
        if axis == 0 and BATCH in followed:
            shape.append(BATCH)  # even if it has one size only: Triton wants this axis symbolic
        elif len(set(lengths)) == 1:
            shape.append(lengths[0])
        else:
            shape.append(followed[0] if followed else f"{name}_axis{axis}")
    if 0 in shape:
        raise InputError(f"'{name}' is always empty, which Triton cannot declare", "Leave it out with 'outputs'.")
    return Tensor(name=name, dtype=typing.cast(DType, dtype), shape=tuple(shape))


def why_unbatchable(
    contract: Contract, cases: Sequence[Case], run: Callable[[Arrays, Sizes], Arrays], tolerance: float
) -> str | None:
    """Triton joins requests along axis 0 and cuts the outputs along it, whatever that axis means to the model."""
    if BATCH not in contract.dims:
        return f"no input has the dim '{BATCH}'"
    for tensor in contract.tensors:
        if tensor.shape[:1] != (BATCH,) or BATCH in tensor.shape[1:]:
            return f"'{tensor.name}' has the shape {list(tensor.shape)}, and only its first axis may be the batch"
    fewest = contract.dims[BATCH].min
    crowded = [case for case in cases if case.sizes[BATCH] > fewest and case.why != SWEEP]
    # The usual batch and the fullest: rows may meet only in a large one.
    chosen = crowded[:1] + sorted(crowded, key=lambda case: (-case.sizes[BATCH], case.bytes))[:1]
    chosen += [case for case in crowded if case.why == OTHER_VALUES]
    for case, rows in itertools.product(chosen, (slice(fewest), slice(-fewest, None))):
        alone = run(rows_of(case.inputs, rows), case.sizes | {BATCH: fewest})
        if reason := why_rows_differ(case.outputs, rows, alone, tolerance):
            return reason
    return None


def why_rows_differ(outputs: Arrays, rows: slice, in_other_company: Arrays, tolerance: float) -> str | None:
    try:
        compare(_with_rows(outputs, rows, in_other_company), outputs, tolerance)
    except Mismatch as mismatch:
        return f"a row's answer depends on the other rows ({mismatch})"
    return None


def _with_rows(outputs: Arrays, rows: slice, replacements: Mapping[str, Array]) -> Arrays:
    """Errors are relative to the whole output, since one row may have no scale to speak of."""
    patched = {name: array.copy() for name, array in outputs.items()}
    for name, array in replacements.items():
        if array.shape != patched[name][rows].shape:
            raise Mismatch(f"output '{name}' changes its shape")
        patched[name][rows] = array
    return patched
