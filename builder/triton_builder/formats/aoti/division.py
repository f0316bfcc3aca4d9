"""Makes a package compute `//` and `%` on floats as PyTorch does.

Inductor rounds the quotient before it takes the floor. So `1.0 // 0.1` is 10 and not 9, and the remainder of a large
number loses all its digits.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.decomposition import decompositions

from triton_builder.formats.rewrites import arithmetic

aten = torch.ops.aten


def exact_division() -> AbstractContextManager[Any]:
    """Adds to Inductor's decompositions, which see every spelling of the two as one of these operators.

    A decomposition that returns NotImplemented leaves the call to Inductor.
    """
    divisions = dict.fromkeys([aten.div.Tensor_mode, aten.div.Scalar_mode], _divide)
    remainders = dict.fromkeys([aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor], _remainder)
    return mock.patch.dict(decompositions, divisions | remainders)


def _divide(input: Tensor, other: Tensor | float, *, rounding_mode: str | None) -> Any:
    if rounding_mode == "floor" and torch.result_type(input, other).is_floating_point:
        return arithmetic.floor_divide(input, other)
    return NotImplemented


def _remainder(input: Tensor | float, other: Tensor | float) -> Any:
    if torch.result_type(input, other).is_floating_point:
        return arithmetic.remainder(input, other)
    return NotImplemented
