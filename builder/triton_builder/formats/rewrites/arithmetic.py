"""Rewrites of operators that work element by element. `aoti/decompositions.py` uses three of them too."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_builder.formats.rewrites.tracing import as_tensor, is_size, may_be_negative


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The exporter divides y by x, which gives NaN where both are zero, as in silence."""
    y, x = input, other
    ratio = torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), y.abs() / x.abs())
    angle = torch.where(signbit(x), math.pi - ratio.atan(), ratio.atan())
    return torch.where(signbit(y), -angle, angle)


def signbit(input: Tensor) -> Tensor:
    """The exporter misses a negative zero."""
    return (input < 0) | (1 / input < 0)


def angle(input: Tensor) -> Tensor | None:
    """The exporter has the faults of `atan2` for a complex number, and keeps integers whole."""
    if input.is_complex():
        parts = torch.view_as_real(input)
        return atan2(parts[..., 1], parts[..., 0])
    return None if input.is_floating_point() else input.float().angle()


def copysign(input: Tensor, other: Tensor | float) -> Tensor:
    """ONNX has no such operator."""
    magnitude, sign = _promoted(input, other)
    magnitude = magnitude.abs() if magnitude.is_floating_point() else magnitude.float().abs()
    return magnitude * (1 - 2 * signbit(sign).to(magnitude.dtype))


def floor_divide(input: Tensor | float, other: Tensor | float) -> Tensor | None:
    """The exporter rounds integers towards zero, and the quotient of floats before it takes the floor.

    Positive sizes stay as they are, since TensorRT takes few operators on them.
    """
    if _are_sizes(input, other) and not (may_be_negative(input) or may_be_negative(other)):
        return None
    a, b = _promoted(input, other)
    if not a.is_floating_point():
        # Each exporter has one spelling that is exact. With this one, dynamo would divide in single precision.
        return torch.div(a, b, rounding_mode="floor") if torch.jit.is_tracing() else torch.floor_divide(a, b)
    rest = a.fmod(b)
    nearly_whole = (a - rest) / b - _has_other_sign(rest, b).to(a.dtype)
    below = nearly_whole.floor()
    whole = below + (nearly_whole - below > 0.5).to(a.dtype)  # `round` would take a half to the even side
    # Plain division gives a zero its sign, and answers for a zero divisor, where fmod is NaN.
    plain = a / b
    return torch.where(b == 0, plain, copysign(whole, plain))


def remainder(input: Tensor | float, other: Tensor | float) -> Tensor | None:
    """The exporter subtracts a rounded multiple, which leaves nothing of a phase after many turns."""
    if _are_sizes(input, other) or not torch.result_type(input, other).is_floating_point:
        return None
    a, b = _promoted(input, other)
    rest = a.fmod(b)
    return torch.where(_has_other_sign(rest, b), rest + b, rest)


def divide(input: Tensor | float, other: Tensor | float, *, rounding_mode: str | None = None) -> Tensor | None:
    """The tracing exporter truncates floats through an integer, and dynamo divides integers as floats."""
    if rounding_mode is None or _are_sizes(input, other):
        return None
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if not torch.result_type(input, other).is_floating_point:
        a, b = _promoted(input, other)
        return None if torch.jit.is_tracing() else torch.floor_divide(a - a.fmod(b), b)
    quotient = torch.div(input, other)
    return torch.where(quotient < 0, quotient.ceil(), quotient.floor())


def _are_sizes(*operands: Tensor | float) -> bool:
    return all(is_size(one) for one in operands if isinstance(one, Tensor))


def _promoted(*operands: Any) -> list[Tensor]:
    dtype, like = torch.result_type(*operands), next(one for one in operands if isinstance(one, Tensor))
    return [one.to(dtype) if isinstance(one, Tensor) else like.new_full((), one, dtype=dtype) for one in operands]


def _has_other_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def right_shift(input: Tensor | int, other: Tensor | int) -> Tensor | None:
    """The exporter rounds a negative number towards zero, which spoils weights that are packed into integers."""
    dtype = torch.result_type(input, other)
    if not dtype.is_signed or _are_sizes(input, other):
        return None
    divisor = (2.0**other).long() if isinstance(other, Tensor) else 2 ** min(other, 62)
    dividend, _ = _promoted(input, other)
    return torch.div(dividend.long(), divisor, rounding_mode="floor").to(dtype)


def shift(operator: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor | None]:
    def shifted(input: Tensor, other: Tensor | int) -> Tensor | None:
        """Dynamo has no `<<` or `>>` by a tensor, and turns uint8 into int8."""
        if torch.result_type(input, other) == torch.uint8:
            a, b = _promoted(input, other)
            return (operator(a.int(), b.int()) & 255).byte()
        return operator(*_promoted(input, other)) if isinstance(other, Tensor) else None

    return shifted


def power(input: Tensor | float, exponent: Tensor | float) -> Tensor | None:
    """The exporter raises integers in single precision, which has 24 bits."""
    if _are_sizes(input, exponent) or torch.result_type(input, exponent) not in (torch.int32, torch.int64):
        return None
    # With an axis, since the exporter computes scalars in single precision.
    base, times = (one[..., None] for one in _promoted(input, exponent))
    result = base.double().pow(times.double()).round()
    return torch.where((times < 0) & (base.abs() != 1), 0.0, result).to(base.dtype).squeeze(-1)


def logsigmoid(input: Tensor) -> Tensor:
    """The exporter takes the log of a sigmoid, which is zero in the far tail."""
    return input.clamp(max=0) - (-input.abs()).exp().log1p()


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """The exporter takes the exponentials first, which overflow."""
    gap = (input - other).abs().masked_fill(input == other, 0)  # equal infinities have no difference
    return torch.maximum(input, other) + (-gap).exp().log1p()


def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    return logaddexp(input * math.log(2), other * math.log(2)) / math.log(2)


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor | None:
    """The exporter's optimizer takes the default `atol` for zero, and equal infinities are not close."""
    if not input.is_floating_point():
        return None
    gap = (input - other).abs()
    is_close = (input == other) | ((gap - rtol * other.abs() <= atol) & (gap < math.inf))
    return is_close | (input.isnan() & other.isnan()) if equal_nan else is_close


def softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Tensor | None:
    """The exporter ignores the threshold. From the default on, that changes no digit."""
    if threshold >= 20:
        return None
    return torch.where(input * beta > threshold, input, functional.softplus(input, beta))


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """The exporter turns integers into floats, and a scalar into a vector."""
    return input + (tensor1 if isinstance(value, int) and value == 1 else tensor1 * value) * tensor2


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """The exporter has no such operator."""
    return input + tensor1 * value / tensor2


def logspace(
    start: Any, end: Any, steps: Any, base: float = 10, *, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    """The tracing exporter has no such operator, and dynamo keeps its example's number of steps."""
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:  # PyTorch then truncates the ends
        start, end = (one.long() if isinstance(one, Tensor) else torch.sym_int(one) for one in (start, end))
    exponents = linspace(start, end, steps, dtype=torch.float64, **options)
    return exponents.new_full((1,), base).pow(exponents).to(dtype)


def linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """The exporter divides by zero for a single step, and ignores an integer dtype."""
    dtype = dtype or torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64
    done = torch.arange(steps, device=options.get("device")).to(wide)
    left = done.new_full((), -1) + steps - done
    # As vectors, since the exporter computes scalars in single precision. PyTorch truncates them for an integer dtype.
    ends = (as_tensor(one, done).reshape(1) for one in (start, end))
    start, end = (one if dtype.is_floating_point else one.to(dtype).to(wide) for one in ends)
    step = (end - start) / (done + left).clamp(min=1)
    return torch.where(done < left.clamp(min=1), start + step * done, end - step * left).to(dtype)  # exact at both ends
