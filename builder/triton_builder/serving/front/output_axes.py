"""Finds how an output's length follows a padded dim, as after a stride, so that the padding can be cut off again."""

from collections.abc import Iterator, Sequence

from triton_builder.core.axes import Axis, is_known, normalized, size_of
from triton_builder.core.cases import Case
from triton_builder.core.contract import Contract, Tensor

LARGEST_STRIDE = 1024


def with_derived_output_axes(contract: Contract, padded_dims: Sequence[str], cases: Sequence[Case]) -> Contract:
    """Returns the contract, with arithmetic for each output axis that had only a name of its own."""

    def derived(tensor: Tensor, index: int) -> Axis:
        axis = tensor.shape[index]
        if is_known(axis, contract.dims):
            return axis
        for dim in padded_dims:
            seen = {(case.sizes[dim], case.outputs[tensor.name].shape[index]) for case in cases}
            formulas = list(_formulas(dim, sorted(seen)))
            if formulas and _agree(formulas, dim, contract.dims[dim].sizes):
                return formulas[0]
        return axis

    outputs = tuple(
        tensor.model_copy(update={"shape": tuple(derived(tensor, index) for index in range(len(tensor.shape)))})
        for tensor in contract.outputs
    )
    return contract.model_copy(update={"outputs": outputs})


def _formulas(dim: str, seen: Sequence[tuple[int, int]]) -> Iterator[str]:
    """Yields each `dim * factor + offset` and `(dim + offset) // stride` that gives every size its length."""
    (smallest, shortest), (largest, longest) = seen[0], seen[-1]
    factor = (longest - shortest) // max(largest - smallest, 1)
    if factor > 0 and len({length - size * factor for size, length in seen}) == 1:
        yield _plus(dim if factor == 1 else f"{dim} * {factor}", shortest - smallest * factor)
        return
    for stride in range(2, LARGEST_STRIDE + 1):
        # The offsets for which (size + offset) // stride is the length, in every case.
        offsets = [length * stride - size for size, length in seen]
        for offset in range(max(offsets), min(offsets) + stride):
            yield normalized(f"({_plus(dim, offset)}) // {stride}")


def _plus(text: str, offset: int) -> str:
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else text


def _agree(formulas: Sequence[str], dim: str, sizes: range) -> bool:
    """Whether the cases have settled the length at every size."""
    return all(len({size_of(formula, {dim: size}) for formula in formulas}) == 1 for size in sizes)
