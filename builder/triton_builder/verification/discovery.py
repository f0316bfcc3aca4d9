"""Derives a model's contract from the shapes and dtypes of its cases."""

import typing
from collections.abc import Sequence

from triton_builder.core.cases import Array, Arrays, Case, dtype_name
from triton_builder.core.contract import BATCH, Contract, Dim, DType, Sizes, Tensor, describe
from triton_builder.core.errors import CheckError, InputError
from triton_builder.system.large_arrays import has_nan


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
            if has_nan(array):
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
