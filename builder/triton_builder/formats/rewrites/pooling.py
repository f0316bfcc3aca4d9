"""Rewrites of pooling. ONNX pools with a fixed window, and only tensors that have a batch axis."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_builder.formats.rewrites.sizes import Size, as_vector, per_axis


def with_batch_axis(operator: Callable[..., Tensor], axes: int) -> Callable[..., Tensor | None]:
    def pool(input: Tensor, *args: Any, **options: Any) -> Tensor | None:
        return None if input.dim() == axes + 2 else operator(input[None], *args, **options)[0]

    return pool


def adaptive_average(axes: int) -> Callable[..., Tensor | None]:
    def pool(input: Tensor, output_size: Any) -> Tensor | None:
        counts = per_axis(output_size, axes)
        return None if _is_global(input, counts) else averaged(input, counts)

    return pool


def averaged(input: Tensor, counts: list[Size]) -> Tensor:
    """A product with each bin's weights takes any size."""
    for axis, count in _pooled_axes(input, counts):
        length = input.shape[axis]
        steps = torch.arange(length, device=input.device)[:, None]
        bins = torch.arange(count, device=input.device)
        inside = (((steps + 1) * count > bins * length) & (steps * count < (bins + 1) * length)).to(input.dtype)
        input = (input.transpose(axis, -1) @ (inside / inside.sum(0))).transpose(axis, -1)
    return input


def adaptive_max(axes: int) -> Callable[..., Tensor | None]:
    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
        """The tracing exporter refuses sizes that vary, and dynamo keeps its example's window."""
        counts = per_axis(output_size, axes)
        if _is_global(input, counts):
            return None
        for axis, count in _pooled_axes(input, counts):
            input = _in_bins(input, axis, count).amax(axis + 1)
        return input

    return pool


def adaptive_max_with_indices(axes: int) -> Callable[..., tuple[Tensor, Tensor]]:
    def pool(input: Tensor, output_size: Any, return_indices: bool = True) -> tuple[Tensor, Tensor]:
        pixels = torch.arange(input.flatten(-axes).shape[-1], device=input.device)
        indices = pixels.reshape(input.shape[-axes:]).expand_as(input)
        # From the last axis, since of equal elements PyTorch takes the first in reading order.
        for axis, count in reversed(_pooled_axes(input, per_axis(output_size, axes))):
            input, chosen = _in_bins(input, axis, count).max(axis + 1)
            indices = _in_bins(indices, axis, count).gather(axis + 1, chosen.unsqueeze(axis + 1)).squeeze(axis + 1)
        return input, indices

    return pool


def _in_bins(input: Tensor, axis: int, count: Size) -> Tensor:
    """Splits an axis into bins and their elements. A bin that is shorter than the others repeats its last."""
    length = input.shape[axis]
    divisor = as_vector(count, input)
    bins = torch.arange(count, device=input.device)[:, None]
    firsts = torch.floor_divide(bins * length, divisor)
    lasts = torch.floor_divide((bins + 1) * length - 1, divisor)
    steps = torch.arange(length // count + 2, device=input.device)  # a bin may have part of an element at each end
    positions = torch.where(firsts + steps < lasts, firsts + steps, lasts)
    elements = input.index_select(axis, positions.flatten())
    return elements.reshape(*input.shape[:axis], *positions.shape, *input.shape[axis + 1 :])


def _pooled_axes(input: Tensor, counts: list[Size]) -> list[tuple[int, Size]]:
    return [(axis, count) for axis, count in enumerate(counts, input.dim() - len(counts)) if count is not None]


def _is_global(input: Tensor, counts: list[Size]) -> bool:
    """The exporters are right for a single bin, if there is a batch axis."""
    return input.dim() == len(counts) + 2 and all(isinstance(count, int) and count == 1 for count in counts)
