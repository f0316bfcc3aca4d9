"""Rewrites of `interpolate`. ONNX's Resize rounds sizes and positions in other ways than PyTorch's CPU kernels.

Each output pixel's source is computed from the sizes alone, with PyTorch's roundings, and is then gathered.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triton_builder.formats.rewrites.pooling import averaged
from triton_builder.formats.rewrites.sizes import Size, as_vector, per_axis, scaled
from triton_builder.formats.rewrites.tracing import bind, untraced

_NEAREST = ("nearest", "nearest-exact")
_BLENDING = ("linear", "bilinear", "trilinear", "bicubic")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank
_SMALL_IMAGE = 128  # the output's height plus width, up to which PyTorch takes its channels-last kernel


@dataclass
class _Axis:
    """An axis to resize. Its sizes are vectors of one element."""

    dim: int
    length: Tensor
    count: Tensor
    steps: Tensor  # from 0 to the count
    factor: float | None  # if PyTorch takes the scale from it, and not from the sizes

    def scale(self, dtype: torch.dtype) -> Tensor:
        """Returns the distance between two output pixels, in input pixels."""
        if self.factor is None:
            return self.length.to(dtype) / self.count.to(dtype)
        return torch.tensor([1 / self.factor], dtype=dtype, device=self.steps.device)

    def centres(self, dtype: torch.dtype) -> Tensor:
        """Returns where each output pixel lies in the input. Doubles round once, as PyTorch's multiply-add does."""
        return ((self.steps.double() + 0.5) * self.scale(dtype).double() - 0.5).to(dtype)

    def take(self, input: Tensor, positions: Tensor) -> Tensor:
        last = (self.length - 1).to(positions.dtype)
        return input.index_select(self.dim, torch.minimum(positions.relu(), last).long())


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    rank = input.dim() - 2
    factors = [] if scale_factor is None else per_axis(scale_factor, rank)
    if not all(isinstance(factor, int | float) for factor in factors):
        return None  # the model computes them from its sizes
    if mode in _NEAREST and factors and all(map(_repeats_pixels, factors)):
        return functional.interpolate(input, scale_factor=scale_factor, mode="nearest")
    if mode not in _NEAREST and not input.is_floating_point():
        return None  # PyTorch blends bytes in fixed point
    if not _needs_rewrite(mode, factors, bool(align_corners), antialias):
        return None

    counts = per_axis(size, rank)
    if factors:
        counts = [scaled(length, factor) for length, factor in zip(input.shape[2:], factors, strict=True)]
    if mode == "area":
        return averaged(input, counts)
    if recompute_scale_factor or not factors:
        factors = [None] * rank

    result = input
    axes = [_axis(input, dim, *resized) for dim, resized in enumerate(zip(counts, factors, strict=True), 2)]
    for axis in axes:
        if mode in _NEAREST:
            result = axis.take(result, _nearest(input, axis, axes, is_exact=mode == "nearest-exact"))
        elif antialias:
            result = _antialiased(result, axis, mode, bool(align_corners))
        else:
            result = _blended(result, axis, mode, bool(align_corners))
    return _laid_out_like(input, result)


def _axis(input: Tensor, dim: int, count: Size, factor: float | None) -> _Axis:
    steps = torch.arange(count, device=input.device)
    return _Axis(dim, as_vector(input.shape[dim], input), as_vector(count, input), steps, factor)


def _repeats_pixels(factor: float) -> bool:
    """Most whole factors do. But in single precision 41 * (1 / 41) is under 1, so PyTorch is a pixel late."""
    reciprocal = Fraction(float(np.float32(1 / factor)))
    return float(factor).is_integer() and reciprocal * int(factor) >= 1 - Fraction(1, 2**25)


def _needs_rewrite(mode: str, factors: list[float], align_corners: bool, antialias: bool) -> bool:
    if antialias:  # which only dynamo exports
        return mode in _BLENDING and (align_corners or bool(factors)) and not torch.jit.is_tracing()
    if mode not in _BLENDING:
        return mode in (*_NEAREST, "area")
    if not factors:
        return mode == "linear"  # only a signal is long enough for the last bit of a position to show
    return not all(float(factor).is_integer() or factor in (0.5, 0.25, 0.125) for factor in factors)


def _nearest(input: Tensor, axis: _Axis, axes: list[_Axis], is_exact: bool) -> Tensor:
    """PyTorch has two kernels, which now and then pick different pixels. The layout and the sizes decide."""
    channels_last = _nearest_in_channels_last(axis, is_exact)
    if _is_channels_last(input) and _has_many_channels(input):
        return channels_last
    general = _nearest_in_general(axis, _position_dtype(input), is_exact)
    if len(axes) != 2:
        return general
    return torch.where(axes[0].count + axes[1].count <= _SMALL_IMAGE, channels_last, general)


def _nearest_in_general(axis: _Axis, dtype: torch.dtype, is_exact: bool) -> Tensor:
    positions = axis.centres(dtype) + 0.5 if is_exact else axis.steps.to(dtype) * axis.scale(dtype)
    return positions.float().floor()


def _nearest_in_channels_last(axis: _Axis, is_exact: bool) -> Tensor:
    steps, scale = axis.steps.float(), axis.scale(torch.float32)
    if is_exact:
        return ((steps + 0.5) * scale).floor()
    # For an equal or a doubled size it ignores the factor.
    scale = scale.masked_fill(axis.count == axis.length, 1)
    scale = scale.masked_fill(axis.count == axis.length * 2, 0.5)
    return (steps * scale).floor()


def _blended(input: Tensor, axis: _Axis, mode: str, align_corners: bool) -> Tensor:
    dtype = _position_dtype(input)
    positions = axis.steps.to(dtype) * _corner_scale(axis, dtype) if align_corners else axis.centres(dtype)
    if mode == "bicubic":
        offsets = [-1, 0, 1, 2]
    else:
        offsets = [0, 1]
        positions = torch.where(axis.count == axis.length, axis.steps.to(dtype), positions)  # whatever the factor
    along_axis = [-1] + [1] * (input.dim() - axis.dim - 1)
    terms = []
    for offset in offsets:
        neighbours = positions.floor() + offset
        weights = _weights((positions - neighbours).abs(), mode, sharpness=0.75)
        terms.append(axis.take(input, neighbours) * weights.to(input.dtype).reshape(along_axis))
    return sum(terms[1:], terms[0])


def _antialiased(input: Tensor, axis: _Axis, mode: str, align_corners: bool) -> Tensor:
    """The exporter ignores the scale factor's fraction and aligns corners in another way."""
    scale = _corner_scale(axis, torch.float32) if align_corners else axis.scale(torch.float32)
    pixels = torch.arange(input.shape[axis.dim], device=input.device) + 0.5
    distances = (pixels[:, None] - (axis.steps + 0.5) * scale).abs() / scale.clamp(min=1)
    weights = _weights(distances, mode, sharpness=0.5)
    return (input.transpose(axis.dim, -1) @ (weights / weights.sum(0)).to(input.dtype)).transpose(axis.dim, -1)


def _corner_scale(axis: _Axis, dtype: torch.dtype) -> Tensor:
    scale = (axis.length - 1).to(dtype) / (axis.count - 1).to(dtype)
    return scale.masked_fill(axis.count == 1, 0)


def _weights(x: Tensor, mode: str, sharpness: float) -> Tensor:
    """Returns the weights of pixels at the distances `x`. The cubic is Keys's kernel, with a = -sharpness."""
    if mode != "bicubic":
        return (1 - x).relu()
    near = ((2 - sharpness) * x - (3 - sharpness)) * x * x + 1
    far = -sharpness * (x - 1) * (2 - x).relu() ** 2
    return torch.where(x < 1, near, far)


def _position_dtype(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def _is_channels_last(input: Tensor) -> bool:
    layout = _CHANNELS_LAST.get(input.dim())
    return layout is not None and not input.is_contiguous() and input.is_contiguous(memory_format=layout)


def _has_many_channels(input: Tensor) -> bool:
    with untraced():
        return input.shape[1] > 3


def _laid_out_like(input: Tensor, result: Tensor) -> Tensor:
    """PyTorch keeps the layout, on which a later `view` or the kernel of a later resizing depends."""
    layout = _CHANNELS_LAST[input.dim()] if _is_channels_last(input) else torch.contiguous_format
    if not torch.jit.is_tracing():
        return result.contiguous(memory_format=layout)
    with untraced():  # ONNX has no layouts
        laid_out = result.contiguous(memory_format=layout)
    bind(laid_out, result)
    return laid_out
