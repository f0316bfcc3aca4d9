"""Keeps a traced size usable as a number on a GPU.

The tracer turns each size into a scalar tensor on the CPU. A few operators refuse that beside a tensor on a GPU.
"""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

NEEDS_ONE_DEVICE = re.compile(r"(clamp(_min|_max)?|clip)_?|repeat_interleave|searchsorted|bucketize|isin|quantile")


def to_device_of(scalar: Tensor, operand: Tensor) -> Tensor:
    return scalar if scalar.device == operand.device else scalar.to(operand.device)


class SizesFollowOperands(TorchFunctionMode):
    """Moves those operators' scalars to their operand's device."""

    def __init__(self, move: Callable[[Tensor, Tensor], Tensor] = to_device_of) -> None:
        super().__init__()
        self._move = move

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not NEEDS_ONE_DEVICE.fullmatch(getattr(func, "__name__", "")):
            return func(*args, **kwargs)
        operand = next((one for one in (*args, *kwargs.values()) if isinstance(one, Tensor) and one.dim()), None)

        def moved(value: object) -> object:
            if operand is not None and isinstance(value, Tensor) and not value.dim():
                return self._move(value, operand)
            return value

        return func(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})
