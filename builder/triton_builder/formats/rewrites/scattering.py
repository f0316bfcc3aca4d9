"""Rewrites of operators that write by position, where a position may come more than once."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from triton_builder.formats.rewrites.arithmetic import floor_divide
from triton_builder.formats.rewrites.tracing import as_tensor

_NEUTRAL = {"sum": 0, "prod": 1}  # by reduction
_REDUCTIONS = {"add": "sum", "multiply": "prod"}  # by the name that `scatter` has for it


def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor | None:
    """With a repeated index, the exporter keeps one of the values in place of their sum."""
    if not accumulate or any(index is None for index in indices):
        return None
    given = [positions for index in indices if index is not None for positions in _as_positions(index)]
    flat = given[0] * 0
    for size, index in zip(input.shape, given, strict=False):
        flat = flat * size + torch.where(index < 0, index + size, index)
    rest = input.shape[len(given) :]
    rows = values.expand((*flat.shape, *rest)).reshape(-1, *rest)
    return index_add(input.reshape(-1, *rest), 0, flat.reshape(-1), rows).reshape(input.shape)


def _as_positions(index: Tensor) -> Sequence[Tensor]:
    """A mask stands for an index on each of its axes."""
    if index.dtype not in (torch.bool, torch.uint8):
        return [index]
    found = index.nonzero()
    return [found[:, axis] for axis in range(index.dim())]


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """ONNX has no such operator."""
    flat, positions, values = (one.reshape(-1) for one in (input, index, source))
    positions = torch.where(positions < 0, positions + flat.shape[0], positions)
    write = flat.scatter_add if accumulate else flat.scatter
    return write(0, positions, values).reshape_as(input)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """The same fault as in `index_put`."""
    return input.scatter_add(dim, _spread(index, dim, source), source if alpha == 1 else source * alpha)


def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """ONNX has no such operator."""
    return _reduced(input, dim, _spread(index, dim, source), source, reduce, include_self)


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | float | None = None,
    *,
    value: float = 0,
    reduce: str | None = None,
) -> Tensor | None:
    """Neither exporter takes `reduce`."""
    if reduce is None:
        return None
    values = as_tensor(value if src is None else src, input)
    values = _cropped(values, index) if values.dim() else values.expand_as(index)
    return input.scatter_reduce(dim, index, values, _REDUCTIONS[reduce])


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Dynamo's graph fails on a source that is larger than the index."""
    return input.scatter_add(dim, index, _cropped(src, index))


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor | None:
    """For a mean, the exporter keeps one of the values. The tracing one cannot leave out the input's own."""
    if reduce != "mean" and (include_self or not torch.jit.is_tracing()):
        return None
    return _reduced(input, dim, index, _cropped(src, index), reduce, include_self)


def _reduced(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool) -> Tensor:
    if reduce == "mean":
        counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
        sums = (input if include_self else input.masked_fill(counts > 0, 0)).scatter_add(dim, index, src)
        counts = counts + 1 if include_self else counts.clamp(min=1)
        return sums / counts if input.is_floating_point() else cast(Tensor, floor_divide(sums, counts))
    if not include_self:
        # A maximum or a minimum may start from any of its values.
        starts = torch.full_like(src, _NEUTRAL[reduce]) if reduce in _NEUTRAL else src
        input = input.scatter(dim, index, starts)
    return input.scatter_reduce(dim, index, src, reduce)


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    """Turns a position for each slice of the source into one for each element."""
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    return index.long().reshape(shape).expand_as(source)


def _cropped(src: Tensor, index: Tensor) -> Tensor:
    """PyTorch ignores the part of a source that has no index."""
    for axis, size in enumerate(index.shape[: src.dim()]):
        src = src.narrow(axis, 0, size)
    return src
