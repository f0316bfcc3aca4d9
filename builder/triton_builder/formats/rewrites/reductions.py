"""Rewrites of operators that reduce an axis."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_builder.formats.rewrites.calls import tensors_in


def any_nonzero(input: Tensor, *rest: Any, **options: Any) -> Tensor | None:
    """The exporter adds the elements up as integers, so fractions vanish and signs cancel."""
    return None if input.dtype in (torch.bool, torch.uint8) else (input != 0).any(*rest, **options)


def all_nonzero(input: Tensor, *rest: Any, **options: Any) -> Tensor | None:
    """The exporter negates the elements, which ONNX can do to booleans only."""
    return None if input.dtype in (torch.bool, torch.uint8) else (input != 0).all(*rest, **options)


def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    """The exporter has no such operator."""
    ones = (input != 0).long()
    return ones.sum() if dim is None else ones.sum(dim)


def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    """ONNX Runtime keeps integers whole, and lets a row that holds minus infinity underflow."""
    values = input if input.is_floating_point() else input.float()
    peak = values.amax(dim, keepdim=True)
    peak = peak.masked_fill(peak.abs() == math.inf, 0)
    return ((values - peak).exp().sum(dim, keepdim=True).log() + peak).sum(dim, keepdim=keepdim)


def logcumsumexp(input: Tensor, dim: int) -> Tensor | None:
    """The exporter scales all sums by the largest element, so the early ones underflow. This is quadratic in size."""
    if not input.dim():
        return None
    steps = torch.arange(input.shape[dim], device=input.device)
    rows = torch.where(steps <= steps[:, None], input.transpose(dim, -1).unsqueeze(-2), -math.inf)
    return logsumexp(rows, -1).transpose(dim, -1)


def whole_norm(operator: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    def norm(*args: Any, **options: Any) -> Tensor | None:
        """Over all axes, the exporter ignores `keepdim`. Each spelling has its own names for the first arguments."""
        options |= dict(zip(["dim", "keepdim"], args[2:], strict=False))
        if options.pop("dim", None) is not None or not options.pop("keepdim", False):
            return None
        input = next(tensors_in((args, options)))
        return operator(*args[:2], **options).reshape([1] * input.dim())

    return norm


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The exporter bounds the product of the lengths, not each, and takes them before it broadcasts."""
    one, other = (functional.normalize(x, dim=dim, eps=eps) for x in torch.broadcast_tensors(x1, x2))
    return (one * other).sum(dim)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The exporter takes no absolute value, and adds `eps` to the exponent."""
    return _length(x1 - x2 + eps, p, keepdim)


def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: str = "") -> Tensor | None:
    """The exporter takes no absolute value, so it is right for the Euclidean distance only."""
    return None if p == 2 else _length(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, keepdim=False)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The exporter has no such operator."""
    return _length((input - other).reshape(-1), p, keepdim=False)


def _length(vectors: Tensor, p: float, keepdim: bool) -> Tensor:
    if p == 0:
        return (vectors != 0).to(vectors.dtype).sum(-1, keepdim)
    if math.isinf(p):
        return vectors.abs().amax(-1, keepdim) if p > 0 else vectors.abs().amin(-1, keepdim)
    return vectors.abs().pow(p).sum(-1, keepdim).pow(1 / p)
