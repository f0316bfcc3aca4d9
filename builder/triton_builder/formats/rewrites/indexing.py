"""Rewrites of operators that read by position."""

from typing import Any

import torch
from torch import Tensor

from triton_builder.formats.rewrites.sizes import as_vector, per_axis
from triton_builder.formats.rewrites.tracing import bind, may_be_negative, untraced


def getitem(input: Tensor, index: Any) -> Tensor | None:
    """The exporter folds several index tensors into one, where a negative position lands in the row before."""
    parts = list(index) if isinstance(index, tuple) else []
    arrays = [place for place, part in enumerate(parts) if isinstance(part, list) or _rank(part)]
    if len(arrays) < 2:
        return None
    for place in arrays:
        parts[place] = torch.as_tensor(parts[place], device=input.device) if not _rank(parts[place]) else parts[place]
    widths = [_axes_taken(part) for part in parts]
    widths = [
        input.dim() - sum(widths) if part is Ellipsis else width for part, width in zip(parts, widths, strict=True)
    ]
    for place in arrays[1:]:
        if (part := parts[place]).dtype in (torch.int32, torch.int64):
            parts[place] = torch.where(part < 0, part + input.shape[sum(widths[:place])], part)
    return input[tuple(parts)]


def _rank(part: object) -> int:
    return part.dim() if isinstance(part, Tensor) else 0


def _axes_taken(part: object) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1


def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor | None:
    """From a negative start to the end of the axis, the exporter takes nothing."""
    if not may_be_negative(start):
        return None
    size = input.shape[dim]
    return input.narrow(
        dim, torch.where(start < 0, start + size, start) if isinstance(start, Tensor) else start + size, length
    )


def narrow_copy(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """The exporter has no such operator."""
    view = narrow(input, dim, start, length)
    return (input.narrow(dim, start, length) if view is None else view).clone(memory_format=torch.contiguous_format)


def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor | None:
    """The tracing exporter does not wrap a shift that is longer than the axis, and neither takes one that is a size."""
    shifts, dims = per_axis(shifts, 1), per_axis(() if dims is None else dims, 1)
    if not torch.jit.is_tracing() and all(isinstance(shift, int) for shift in shifts):
        return None
    if not dims:
        return _rolled(input.reshape(-1), shifts[0], 0).reshape_as(input)
    for shift, dim in zip(shifts, dims, strict=True):
        input = _rolled(input, shift, dim % input.dim())
    return input


def _rolled(input: Tensor, shift: Any, dim: int) -> Tensor:
    steps = torch.arange(input.shape[dim], device=input.device)
    return input.index_select(dim, (steps - shift) % as_vector(input.shape[dim], input))


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    with untraced():
        view = input.diagonal(offset, dim1, dim2)
    bind(view, diagonal_copy(input, offset, dim1, dim2))
    return view


def linalg_diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return diagonal(A, offset, dim1, dim2)


def diagonal_copy(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The exporter multiplies by an identity matrix, which turns integers into floats and infinities into NaN."""
    matrices = input.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    rows: Any = matrices.shape[-2]  # a traced size is a tensor
    columns: Any = matrices.shape[-1]
    length: Any = torch.minimum(rows, columns) if torch.jit.is_tracing() else torch.sym_min(rows, columns)
    steps = torch.arange(length, device=input.device)
    return matrices.flatten(-2).index_select(input.dim() - 2, steps * (columns + 1))


def diag(input: Tensor, diagonal: int = 0) -> Tensor | None:
    return diagonal_copy(input, diagonal) if input.dim() == 2 else None


def trace(input: Tensor) -> Tensor:
    return diagonal_copy(input).sum()


def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """ONNX has no such operator. Counting needs no sorter, but time and memory for each value and boundary."""
    bounds = sorted_sequence if sorted_sequence.dim() == 1 else sorted_sequence.unsqueeze(-2)
    values = input.unsqueeze(-1) if isinstance(input, Tensor) else input
    is_beyond = bounds > values if right or side == "right" else bounds >= values
    counts = (~is_beyond).long().sum(-1)  # so that a NaN comes last
    return counts.int() if out_int32 else counts


def bucketize(input: Any, boundaries: Tensor, **options: Any) -> Tensor:
    """Dynamo searches in as many steps as its example's boundaries need."""
    return searchsorted(boundaries, input, **options)


def unique(input: Tensor, sorted: bool = True, return_inverse: bool = False, **options: Any) -> Any:
    """PyTorch sorts the result whether or not it is asked to, and the exporter flattens the inverse."""
    results = torch.unique(input, True, return_inverse, **options)
    if return_inverse and options.get("dim") is None:
        return results[0], results[1].reshape_as(input), *results[2:]
    return results


def repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, **options: Any) -> Tensor | None:
    """The exporter repeats along another axis than a negative `dim` means, or fails."""
    if dim is None or dim >= 0:
        return None
    return torch.repeat_interleave(input, repeats, dim + input.dim(), **options)
