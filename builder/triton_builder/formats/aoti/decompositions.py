"""Replaces the few operators that Inductor computes otherwise than PyTorch."""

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
    """Changes Inductor's table, where every spelling of a call has become one of these overloads.

    A decomposition that returns NotImplemented leaves the call to Inductor.
    """
    div, remainder, linspace = aten.div, aten.remainder, aten.linspace
    overloads = {
        _divide: [div.Tensor_mode, div.Scalar_mode],
        _remainder: [remainder.Tensor, remainder.Scalar, remainder.Scalar_Tensor],
        _linspace: [linspace.default, linspace.Tensor_Tensor, linspace.Tensor_Scalar, linspace.Scalar_Tensor],
    }
    return mock.patch.dict(decompositions, {one: function for function in overloads for one in overloads[function]})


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
