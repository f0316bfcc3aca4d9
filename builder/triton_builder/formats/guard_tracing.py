"""Makes a trace record, beside a value that it freezes, the condition under which that value is right."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from triton_builder.verification.traces.conversions import Key, Keys, is_conversion, operator_name


class Guarding(TorchFunctionMode):
    """At each conversion in `guards`, calls `require` with a traced bool tensor and the error for when it is false."""

    def __init__(self, guards: Mapping[Key, str], require: Callable[[Tensor, str], object]) -> None:
        super().__init__()
        self._guards, self._require, self._keys = guards, require, Keys()

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), operator_name(func)
        if self._guards and is_conversion(name, result) and (message := self._guards.get(self._keys.next())):
            self._require(_gives(name, args, kwargs or {}, result), message)
        return result


def _gives(name: str, args: Any, kwargs: Any, result: Any) -> Tensor:
    """Computes with tensors whether the conversion gives this result."""
    tensor = args[0]
    if name == "len":
        return _equal(torch.ones(tensor.shape[0], dtype=torch.long, device=tensor.device).sum(), result)
    if name == "equal":
        return _equal((tensor == args[1]).all(), result)
    if name == "allclose":
        return _equal(torch.isclose(*args, **kwargs).all(), result)
    if name == "contains":
        return _equal((tensor == args[1]).any(), result)
    return _equal(tensor.bool() if isinstance(result, bool) else tensor.long() if name == "int" else tensor, result)


def _equal(tensor: Tensor, value: Any) -> Tensor:
    frozen, flat = torch.tensor(value, dtype=tensor.dtype, device=tensor.device).reshape(-1), tensor.reshape(-1)
    # Both are joined in either order, so that a list of another length compares unequal and does not fail to broadcast.
    same = torch.cat([flat, frozen]) == torch.cat([frozen, flat])
    return same.all() & (
        torch.ones_like(flat, dtype=torch.long).sum() == torch.ones_like(frozen, dtype=torch.long).sum()
    )
