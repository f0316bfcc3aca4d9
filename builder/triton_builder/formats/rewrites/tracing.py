"""Reads and changes what a running trace has recorded for a tensor, apart from what its memory holds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def bind(tensor: Tensor, value: Tensor) -> None:
    """From here on, the trace takes `value` wherever the model reads `tensor`."""
    torch._C._set_value_trace(tensor, torch._C._get_value_trace(value))  # type: ignore[attr-defined]


@contextmanager
def untraced() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def overwrite(tensor: Tensor, values: Tensor) -> Tensor:
    """Does `tensor.copy_(values)`, which the tracing exporter often has no operator for."""
    if not torch.jit.is_tracing():
        return tensor.copy_(values)
    result = values.to(tensor.device, tensor.dtype).expand_as(tensor)
    with untraced():
        tensor.copy_(values)
    bind(tensor, result)
    return tensor


def as_tensor(value: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(like.dtype)
    return like.new_full((), int(value) if isinstance(value, bool) else value)  # the tracer has no bool scalars


def is_size(tensor: Tensor) -> bool:
    """Whether the tracer made this scalar from sizes and constants alone."""
    if tensor.dim() or not torch.jit.is_tracing():
        return False
    pending, seen = [torch._C._get_value_trace(tensor)], set()  # type: ignore[attr-defined]
    while pending:
        value = pending.pop()
        node = value.node()
        if value.unique() in seen or node.kind() in ("aten::size", "aten::numel", "prim::Constant"):
            continue
        if node.kind() == "prim::Param" or (value.isCompleteTensor() and value.type().dim()):
            return False
        seen.add(value.unique())
        pending.extend(node.inputs())
    return True


def may_be_negative(value: Tensor | float) -> bool:
    """A size is taken to keep the sign that it has in the example, since the checks cover the other sizes."""
    if isinstance(value, Tensor) and not is_size(value):
        return True
    with untraced():
        return bool(value < 0)
