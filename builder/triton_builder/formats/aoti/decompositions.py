"""Replaces the few operators that Inductor computes differently from PyTorch."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.decomposition import decompositions

from triton_builder.formats.rewrites import arithmetic

aten = torch.ops.aten
_own_linspace = decompositions[aten.linspace.default]


def exact_decompositions() -> AbstractContextManager[Any]:
    """Within the block, adds to Inductor's table of decompositions, which sees every spelling of a call.

    One that returns NotImplemented leaves the call to Inductor. Inductor reads this table, and not a cached copy, only
    with its setting `fallback_random`.
    """
    exact = {
        aten.div.Tensor_mode: _divide,
        aten.div.Scalar_mode: _divide,
        aten.remainder.Tensor: _remainder,
        aten.remainder.Scalar: _remainder,
        aten.remainder.Scalar_Tensor: _remainder,
        aten.linspace.default: _linspace,
        aten.linspace.Tensor_Tensor: _linspace,
        aten.linspace.Tensor_Scalar: _linspace,
        aten.linspace.Scalar_Tensor: _linspace,
    }
    return mock.patch.dict(decompositions, exact)


def _divide(input: Tensor, other: Tensor | float, *, rounding_mode: str | None) -> Any:
    """Inductor rounds the quotient of floats before it takes the floor, so `1.0 // 0.1` is 10 and not 9."""
    if rounding_mode == "floor" and torch.result_type(input, other).is_floating_point:
        return arithmetic.floor_divide(input, other)
    return NotImplemented


def _remainder(input: Tensor | float, other: Tensor | float) -> Any:
    """Inductor subtracts a rounded multiple, which leaves nothing of a large float's remainder."""
    if torch.result_type(input, other).is_floating_point:
        return arithmetic.remainder(input, other)
    return NotImplemented


def _linspace(*arguments: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """For an integer dtype, PyTorch truncates the ends first and spaces the points in double precision."""
    is_integer = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    linspace = arithmetic.linspace if is_integer else _own_linspace
    return linspace(*arguments, dtype=dtype, **options)
