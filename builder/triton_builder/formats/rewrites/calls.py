"""Reads a call that a TorchFunctionMode sees, and records one to repeat it on another tensor."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

_SOURCE = object()


class RecordedCall:
    """A call, with a gap where `source` was among its arguments."""

    def __init__(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], source: Tensor) -> None:
        def keep(one: object) -> object:
            if one is source:
                return _SOURCE
            # A traced size is a tensor, which `start += 1` changes in place.
            return one.clone() if isinstance(one, Tensor) and not one.dim() else one

        self.name = name
        self._func = func
        self._args, self._kwargs = _mapped((args, kwargs), keep)
        self._given_index = args[1] if self.name == "__getitem__" else _SOURCE
        self.index = as_tuple(self._args[1]) if self.name == "__getitem__" else None

    def __call__(self, source: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = _mapped((self._args, self._kwargs), lambda one: source if one is _SOURCE else one)
        return as_tuple(self._func(*args, **kwargs))

    def was_indexed_by(self, index: object) -> bool:
        return index is self._given_index


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return str(func.__self__.__name__ if name == "__get__" else name.partition(".")[0])


def as_tuple(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for one in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(one)


def _mapped(value: Any, change: Callable[[object], object]) -> Any:
    if isinstance(value, slice):
        return slice(*_mapped((value.start, value.stop, value.step), change))
    if isinstance(value, dict):
        return {key: _mapped(one, change) for key, one in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_mapped(one, change) for one in value)
    return change(value)
