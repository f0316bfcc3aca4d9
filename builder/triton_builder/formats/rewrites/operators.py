"""The table of single operators that an ONNX export gets wrong or lacks, each with its rewrite."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_builder.formats.rewrites.tracing import overwrite

# A rewrite takes its operator's arguments. It returns None for those that need no help, or that it does not cover.
Rewrite = Callable[..., Tensor | None]


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The exporter divides y by x, which gives NaN where both are zero, as in silence."""
    y, x = input, other
    ratio = torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), y.abs() / x.abs())
    angle = torch.where(_has_sign_bit(x), math.pi - ratio.atan(), ratio.atan())
    return torch.where(_has_sign_bit(y), -angle, angle)


def _has_sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


def floor_divide(input: Tensor | float, other: Tensor | float) -> Tensor | None:
    """The exporter rounds towards zero. Sizes stay as they are, since TensorRT takes few operators on them."""
    if not isinstance(input, Tensor) or not (input.dim() or (isinstance(other, Tensor) and other.dim())):
        return None
    return torch.div(input, other, rounding_mode="floor")


def logsigmoid(input: Tensor) -> Tensor:
    """The exporter takes the log of a sigmoid, which is zero in the far tail."""
    return input.clamp(max=0) - (-input.abs()).exp().log1p()


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *rest: Any, **options: Any
) -> Tensor | None:
    """PyTorch gives zeros for a query that an additive mask hides all keys from, as under left padding."""
    if attn_mask is None or not attn_mask.is_floating_point():
        return None
    is_blind = attn_mask.amax(-1, keepdim=True) == -math.inf
    mask = attn_mask.masked_fill(is_blind, 0)
    return functional.scaled_dot_product_attention(query, key, value, mask, *rest, **options).masked_fill(is_blind, 0)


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


def searchsorted(
    sorted_sequence: Tensor, input: Any, *, right: bool = False, side: str | None = None, **others: Any
) -> Tensor | None:
    """ONNX has no such operator. Counting takes time and memory for each pair of a value and a boundary."""
    if others or not isinstance(input, Tensor):
        return None
    bounds = sorted_sequence if sorted_sequence.dim() == 1 else sorted_sequence.unsqueeze(-2)
    values = input.unsqueeze(-1)
    return (bounds <= values if right or side == "right" else bounds < values).long().sum(-1)


def _adaptive_average(axes: int) -> Rewrite:
    def pool(input: Tensor, output_size: Any) -> Tensor | None:
        """ONNX pools with a fixed window. A product with each bin's weights takes any size."""
        sizes = output_size if isinstance(output_size, Sequence) else [output_size] * axes
        if all(isinstance(size, int) and size == 1 for size in sizes):
            return None
        for axis, count in enumerate(sizes, input.dim() - axes):
            if count is not None:
                length = input.shape[axis]
                steps, bins = (
                    torch.arange(length, device=input.device)[:, None],
                    torch.arange(count, device=input.device),
                )
                inside = (((steps + 1) * count > bins * length) & (steps * count < (bins + 1) * length)).to(input.dtype)
                input = (input.transpose(axis, -1) @ (inside / inside.sum(0))).transpose(axis, -1)
        return input

    return pool


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor | None:
    """ONNX has no such operator. A transposed convolution does the inverse transform and the overlap-add at once."""
    if return_complex or onesided is False or input.shape[-2] != n_fft // 2 + 1:
        return None
    parts, hop = torch.view_as_real(input), hop_length or n_fft // 4
    window = parts.new_ones(win_length or n_fft) if window is None else window
    margin = n_fft - window.shape[0]
    window = functional.pad(window, (margin // 2, margin - margin // 2))
    bins, steps = torch.arange(n_fft // 2 + 1, device=parts.device)[:, None], torch.arange(n_fft, device=parts.device)
    angles = (bins * steps % n_fft).to(parts.dtype) * (2 * math.pi / n_fft)
    # Each bin stands for its mirror image too, except those that are their own.
    weights = (1 + (2 * bins % n_fft != 0).to(parts.dtype)) / (math.sqrt(n_fft) if normalized else n_fft)
    basis = torch.cat([angles.cos() * weights, -angles.sin() * weights]) * window
    frames = torch.cat([parts[..., 0], parts[..., 1]], -2)
    frames = frames if input.dim() == 3 else frames[None]
    signal = functional.conv_transpose1d(frames, basis[:, None], stride=hop)[:, 0]
    overlap = functional.conv_transpose1d(torch.ones_like(frames[:1, :1]), window.square()[None, None], stride=hop)[0]
    start = n_fft // 2 if center else 0
    kept = slice(start, (-start or None) if length is None else start + length)
    signal = signal[:, kept] / overlap[:, kept]
    signal = signal if length is None else functional.pad(signal, (0, length - signal.shape[1]))
    return signal if input.dim() == 3 else signal[0]


def _in_place(rewrite: Rewrite) -> Rewrite:
    def write(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        return None if (result := rewrite(tensor, *args, **kwargs)) is None else overwrite(tensor, result)

    return write


_TABLE: list[tuple[Rewrite, list[object]]] = [
    (atan2, [torch.atan2, torch.arctan2, Tensor.atan2, Tensor.arctan2]),
    (floor_divide, [torch.floor_divide, Tensor.floor_divide, Tensor.__floordiv__]),
    (_in_place(floor_divide), [Tensor.floor_divide_, Tensor.__ifloordiv__]),
    (logsigmoid, [functional.logsigmoid]),
    (attention, [functional.scaled_dot_product_attention]),
    (index_put, [torch.index_put, Tensor.index_put]),
    (_in_place(index_put), [torch.index_put_, Tensor.index_put_]),
    (index_add, [torch.index_add, Tensor.index_add]),
    (_in_place(index_add), [Tensor.index_add_]),
    (searchsorted, [torch.searchsorted]),
    (_adaptive_average(1), [functional.adaptive_avg_pool1d]),
    (_adaptive_average(2), [functional.adaptive_avg_pool2d]),
    (_adaptive_average(3), [functional.adaptive_avg_pool3d]),
    (Tensor.detach, [Tensor.data.__get__]),  # the tracer takes `data` for a constant
    (istft, [torch.istft, Tensor.istft]),
]
ONNX_REWRITES = {operator: rewrite for rewrite, operators in _TABLE for operator in operators}
