"""Derives a model's contract from the shapes and dtypes of its cases."""

import typing
from collections.abc import Mapping, Sequence

from triton_builder.core.axes import size_of
from triton_builder.core.cases import Array, Arrays, Case, dtype_name
from triton_builder.core.contract import BATCH, Contract, DType, Tensor, describe
from triton_builder.core.errors import CheckError, InputError
from triton_builder.sources.reference import ModelReference
from triton_builder.system.large_arrays import has_nan


def discover_contract(reference: ModelReference, cases: Sequence[Case]) -> Contract:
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
    known = {axis: [size_of(axis, case.sizes) for case in cases] for axis in reference.axes}
    inputs = {name: _tensor(name, [case.inputs[name] for case in cases], known) for name in first.inputs}
    outputs = {name: _tensor(name, [case.outputs[name] for case in cases], known) for name in first.outputs}
    state = {carried.input: carried.served_output for carried in reference.project.state(reference.name)}
    for name, output in state.items():
        _require_next_value(inputs[name], outputs[output])
    if state and len(outputs) == len(state):
        raise InputError("state: every output is state, so a client would get no answer", "Return another tensor too.")
    return Contract(dims=reference.dims, inputs=tuple(inputs.values()), outputs=tuple(outputs.values()), state=state)


def _require_next_value(state: Tensor, output: Tensor) -> None:
    """Triton's config gives both one dtype and one shape."""

    def form(tensor: Tensor) -> object:
        return tensor.dtype, [axis if isinstance(axis, int) or axis == BATCH else None for axis in tensor.shape]

    if form(state) != form(output):
        raise InputError(
            f"state: '{output.name}' is {output.dtype} {list(output.shape)}, "
            f"so it cannot be the next value of '{state.name}', {state.dtype} {list(state.shape)}",
            "Give both the same batch_axis. Declare an axis that grows with a dim that starts at 0.",
        )


def _kinds(arrays: Arrays) -> str:
    return ", ".join(f"{name} ({array.dtype}, rank {array.ndim})" for name, array in arrays.items())


def _tensor(name: str, arrays: Sequence[Array], known: Mapping[str, list[int]]) -> Tensor:
    """Describes a tensor. `known` has the length of each dim and derived axis in every case."""
    if (dtype := dtype_name(arrays[0])) not in typing.get_args(DType):
        raise InputError(f"'{name}' is {dtype}, which Triton cannot carry")
    shape: list[int | str] = []
    for axis in range(arrays[0].ndim):
        lengths = [array.shape[axis] for array in arrays]
        followed = [other for other in known if lengths == known[other]]
        if axis == 0 and BATCH in followed:
            shape.append(BATCH)  # even if it has one size only: Triton wants this axis symbolic
        elif len(set(lengths)) == 1:
            shape.append(lengths[0])
        else:
            shape.append(followed[0] if followed else f"{name}_axis{axis}")
    if 0 in shape:
        raise InputError(f"'{name}' is always empty, which Triton cannot declare", "Leave it out with 'outputs'.")
    return Tensor(name=name, dtype=typing.cast(DType, dtype), shape=tuple(shape))
