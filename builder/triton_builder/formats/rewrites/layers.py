"""Rewrites of attention, sampling on a grid, losses and the inverse STFT."""

import math
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from triton_builder.formats.rewrites.arithmetic import logsigmoid

_attend = functional.scaled_dot_product_attention


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *rest: Any, **options: Any
) -> Tensor | None:
    """PyTorch gives zeros for a query that an additive mask hides all keys from, as under left padding."""
    if attn_mask is None or (attn_mask.dtype == torch.bool and query.dtype == torch.float32):
        return None
    if attn_mask.dtype == torch.bool:  # the exporter would add it as fp32, and all that follows would have that type
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
    is_blind = (attn_mask == -math.inf).all(-1, keepdim=True)  # not amax, which ONNX Runtime makes finite on a GPU
    mask = attn_mask.masked_fill(is_blind, 0)
    return _attend(query, key, value, mask, *rest, **options).masked_fill(is_blind, 0)


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """It turns a padding mask into an additive one, and a mode does not see the calls inside an operator."""

    def attend(*args: Any, **kwargs: Any) -> Tensor:
        return _attend(*args, **kwargs) if (result := attention(*args, **kwargs)) is None else result

    with mock.patch.object(functional, "scaled_dot_product_attention", attend):
        return functional.multi_head_attention_forward(*args, **kwargs)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor | None:
    """ONNX Runtime's pixel index overflows for a point far outside, such as a projection at depth zero gives."""
    if padding_mode == "reflection":
        return None
    return functional.grid_sample(input, grid.clamp(-100, 100), mode, padding_mode, align_corners)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The same fault as in `logsigmoid`."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    positive = target if pos_weight is None else target * pos_weight
    losses = -(positive * logsigmoid(input) + (1 - target) * logsigmoid(-input))
    losses = losses if weight is None else losses * weight
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def multilabel_soft_margin_loss(*args: Any, **kwargs: Any) -> Tensor:
    with mock.patch.object(functional, "logsigmoid", logsigmoid):
        return functional.multilabel_soft_margin_loss(*args, **kwargs)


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
