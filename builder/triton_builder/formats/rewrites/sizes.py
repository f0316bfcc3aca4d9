"""Computes with sizes inside the graph, so that a rewrite holds at other sizes than its example's."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

# A plain number, a scalar tensor while tracing, or a symbol under dynamo.
Size = Any

_LONGEST = 2**26  # the axis up to which `scaled` is exact
_POWERS_OF_TWO = [2**exponent for exponent in range(31)]


def per_axis(value: Any, axes: int) -> list[Any]:
    """Spells out an argument that may be given once for all axes."""
    return list(value) if isinstance(value, Sequence) else [value] * axes


def as_vector(size: Size, like: Tensor) -> Tensor:
    """With an axis, since the tracing exporter computes scalars in single precision."""
    vector: Tensor = torch.zeros(1, dtype=torch.long, device=like.device) + size
    return vector


def scaled(size: Size, factor: float) -> Size:
    """Returns `int(size * factor)` as double precision gives it, by integers alone, since TensorRT has no doubles."""
    if isinstance(size, int):
        return int(size * factor)
    ratio = Fraction(factor).limit_denominator(_LONGEST)
    product = size * ratio.numerator
    count = _quotient(product, ratio.denominator)
    # As a double, 0.7 is a little under 7/10. So 90 * 0.7 falls short of 63, while 10 * 0.7 rounds up to 7.
    shortfall = (1 - Fraction(factor) / ratio) * 2**54
    if shortfall <= 1:
        return count
    # Doubles are evenly spaced up to each power of two, so the counts that fall short are those just under one.
    ends = torch.tensor(_POWERS_OF_TWO)
    starts = torch.tensor([int(end / shortfall) for end in _POWERS_OF_TWO])
    is_whole = as_vector(product - count * ratio.denominator, ends) == 0
    falls_short = is_whole & (starts < count) & (ends >= count)
    corrected = count - falls_short.long().sum(0).clamp(max=1)
    if torch.jit.is_tracing():
        return corrected
    symbol = corrected.item()
    torch._check(symbol == torch.sym_int(size * factor))  # or dynamo knows nothing of the shapes that follow
    return symbol


def _quotient(size: Size, divisor: int) -> Size:
    return size if divisor == 1 else size // divisor
