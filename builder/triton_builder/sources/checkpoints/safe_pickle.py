"""Reads a pickle without running its code: every class or function that is not listed becomes an inert stand-in.

torch's `weights_only` would refuse the whole file for one argparse.Namespace beside the weights.
"""

import collections
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch


class StandIn:
    """An inert object that accepts whatever state, items and calls a pickle gives it."""

    name: str
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *arguments: object, **keywords: object) -> "StandIn":
        self = super().__new__(cls)
        self.state, self.entries = None, {}
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def __call__(self, *arguments: object) -> "StandIn":
        return self

    def extend(self, items: object) -> None:
        pass

    add = append = extend


class _Sealed:
    """Wraps a function for a pickle to call, since a pickle can set attributes on any object that it gets."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: object) -> Any:
        return self._function(*arguments)

    def __setstate__(self, state: object) -> NoReturn:
        raise pickle.UnpicklingError("it tries to alter a function")


def _tensor_of_type(rebuild: Any, kind: Any, arguments: Any, state: object) -> object:
    """Rebuilds a plain tensor that has Python attributes. A subclass stays inert: its values may mean anything."""
    return rebuild(*arguments) if getattr(kind, "name", "") in ("torch.Tensor", "torch.nn.parameter.Buffer") else kind()


CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "builtins.set": set,
    "__builtin__.set": set,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # how protocol 2 spells bytes
    "torch.Size": torch.Size,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": lambda data, *rest: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
    "torch._tensor._rebuild_from_type_v2": _tensor_of_type,
}
DATA: dict[str, object] = {name: _Sealed(function) for name, function in CONSTRUCTORS.items()}
DATA |= {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
DATA["torch.storage.UntypedStorage"] = types.SimpleNamespace(dtype=torch.uint8)


def restricted(not_run: list[str], also: Mapping[str, object] | None = None) -> Any:
    """Returns a `pickle_module` for torch.load that adds the name of each replaced class or function to `not_run`."""
    known = DATA | dict(also or {})

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (path := f"{module}.{name}") not in known:
                known[path] = type("StandIn", (StandIn,), {"name": path})
                not_run.append(path)
            return known[path]

    return types.SimpleNamespace(
        __name__=__name__, Unpickler=Unpickler, load=lambda file, **options: Unpickler(file, **options).load()
    )
