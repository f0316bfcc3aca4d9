"""Calls that an ONNX export gets wrong and that have no rewrite, since models hardly make them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from triton_builder.core.errors import CheckError


def refused(what: str, applies: Callable[..., bool] | None = None) -> Callable[..., None]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        if applies is None or applies(*args, **kwargs):
            raise CheckError(f"the exporter gives wrong answers for {what}", "Use format: torchscript.")

    return refuse


def overrides_divisor(*args: Any, divisor_override: int | None = None, **_: Any) -> bool:
    return (args[6] if len(args) > 6 else divisor_override) is not None


def trains_batch_norm(input: Tensor, running_mean: Tensor | None, *_: Any, training: bool = False, **__: Any) -> bool:
    return training and running_mean is not None


def renormalizes(*_: Any, max_norm: float | None = None, **__: Any) -> bool:
    return max_norm is not None


def renormalizes_or_pads(*_: Any, padding_idx: int | None = None, **options: Any) -> bool:
    return padding_idx is not None or renormalizes(**options)


def is_unusual_variance(
    input: Tensor, dim: Any = None, *_: Any, correction: float | None = None, keepdim: bool = False, **__: Any
) -> bool:
    return (isinstance(correction, float) and not correction.is_integer()) or (dim is None and keepdim)


def crops_circularly(input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> bool:
    return mode == "circular" and any(isinstance(width, int) and width < 0 for width in pad)
