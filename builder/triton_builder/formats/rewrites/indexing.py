"""Rewrites of operators that read or write by position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_builder.formats.rewrites.arithmetic import floor_divide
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


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The exporter multiplies by an identity matrix, which turns integers into floats and infinities into NaN."""
    matrices = input.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    rows: Any = matrices.shape[-2]  # a traced size is a tensor
    columns: Any = matrices.shape[-1]
    length: Any = torch.minimum(rows, columns)
    steps = torch.arange(length, device=input.device)
    with untraced():
        view = input.diagonal(offset, dim1, dim2)
    bind(view, matrices.flatten(-2).index_select(input.dim() - 2, steps * (columns + 1)))
    return view


def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor | None:
    """With a repeated index, the exporter keeps one of the values in place of their sum."""
    given = [index for index in indices if index is not None and index.dtype in (torch.int32, torch.int64)]
    if not accumulate or len(given) < len(indices):
        return None
    flat = given[0] * 0
    for size, index in zip(input.shape, given, strict=False):
        flat = flat * size + torch.where(index < 0, index + size, index)
    rest = input.shape[len(given) :]
    rows = values.expand((*flat.shape, *rest)).reshape(-1, *rest)
    return index_add(input.reshape(-1, *rest), 0, flat.reshape(-1), rows).reshape(input.shape)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """The same fault as in `index_put`."""
    shape = [-1 if axis == dim % input.dim() else 1 for axis in range(input.dim())]
    return input.scatter_add(
        dim, index.long().reshape(shape).expand_as(source), source if alpha == 1 else source * alpha
    )


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor | None:
    """For a mean, the exporter keeps one of the values."""
    if reduce != "mean":
        return None
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    sums = (input if include_self else input.masked_fill(counts > 0, 0)).scatter_add(dim, index, src)
    counts = counts + 1 if include_self else counts.clamp(min=1)
    return sums / counts if input.is_floating_point() else floor_divide(sums, counts)


def searchsorted(
    sorted_sequence: Tensor, input: Any, *, right: bool = False, side: str | None = None, **others: Any
) -> Tensor | None:
    """ONNX has no such operator. Counting takes time and memory for each pair of a value and a boundary."""
    if others or not isinstance(input, Tensor):
        return None
    bounds = sorted_sequence if sorted_sequence.dim() == 1 else sorted_sequence.unsqueeze(-2)
    values = input.unsqueeze(-1)
    return (bounds <= values if right or side == "right" else bounds < values).long().sum(-1)


def unique(input: Tensor, sorted: bool = True, return_inverse: bool = False, **options: Any) -> Any:
    """PyTorch sorts the result whether or not it is asked to, and the exporter flattens the inverse."""
    results = torch.unique(input, True, return_inverse, **options)
    if return_inverse and options.get("dim") is None:
        return results[0], results[1].reshape_as(input), *results[2:]
    return results
