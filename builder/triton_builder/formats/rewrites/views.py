"""Carries writes in place between a tensor and its views, which the tracing ONNX exporter treats as copies.

The tensors' memory is right throughout. Only the trace is corrected, by binding a tensor to another value of the
graph. The exporter drops what nothing reads, so a write to a view whose base is no longer used costs nothing.
"""

import functools
import math
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from triton_builder.core.errors import CheckError
from triton_builder.formats.rewrites.calls import RecordedCall, as_tuple, tensors_in
from triton_builder.formats.rewrites.tracing import as_tensor, bind, overwrite, untraced

WRITES = re.compile(r"[^_].*_|__(setitem|i(add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor|lshift|rshift))__")
MOVES_AXES = re.compile(r"((un)?squeeze|transpose|t|swapaxes|swapdims)_")
KEEPS_VALUES = re.compile(r"(requires_grad|detach|share_memory)_")
RESHAPES = re.compile(r"(view|reshape)(_as)?|(un)?(flatten|squeeze)|ravel|detach|data|atleast_\dd")
OWN_INVERSE = re.compile(r"transpose|swapaxes|swapdims|t|T|mT")
SPLITS = re.compile(r"chunk|unbind|(tensor_|[hvd])?split(_with_sizes)?")


@dataclass(eq=False)
class _Alias:
    """A tensor that shares memory with others. A view is result number `part` of `call` on `source`."""

    tensor: "weakref.ref[Tensor]"
    source: Any = None
    call: Any = None
    part: int = 0
    views: "weakref.WeakSet[_Alias]" = field(default_factory=weakref.WeakSet)
    is_stale: bool = False  # if so, its views are too

    def take(self, source: Tensor) -> Tensor:
        view: Tensor = self.call(source)[self.part]
        return view

    def outdate_views(self, written: "_Alias | None" = None) -> None:
        for view in self.views:
            if not (view.is_stale or view is written or (written and _are_apart(view, written))):
                view.is_stale = True
                view.outdate_views()


class TracedViews:
    """Writes a changed view back to its base, and derives a view again if it is read after its base has changed."""

    def __init__(self) -> None:
        self._aliases = WeakIdKeyDictionary()
        self._written: _Alias | None = None  # by the last call

    def call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns `func(*args, **kwargs)`, where `func` does the work of the operator `name`."""
        run, tensors = functools.partial(func, *args, **kwargs), list(tensors_in((args, kwargs)))
        written, self._written = self._written, None
        if not tensors or KEEPS_VALUES.fullmatch(name):
            return run()
        if name == "__setitem__" and written and _is_assigned_back(written, *args):
            return None
        for tensor in tensors:
            self._refresh(tensor)
        if MOVES_AXES.fullmatch(name):
            moved = RecordedCall(name[:-1], getattr(Tensor, name[:-1]), args, kwargs, tensors[0])
            return self._move_axes(run, moved, tensors[0])
        if name == "__setitem__" and (_adds_axes(args[1]) or _is_whole(args[1])):
            return self._write(lambda: _assign(run, *args), tensors[:1])
        if name in ("copy_", "fill_", "zero_") and args:
            value = next(iter((*args[1:], kwargs.get("value", kwargs.get("other", 0)))))
            return self._write(lambda: overwrite(args[0], as_tensor(value, args[0])), tensors[:1])
        if WRITES.fullmatch(name) or kwargs.get("inplace"):
            return self._write(run, tensors[:1])
        if outputs := list(tensors_in(kwargs.get("out"))):
            return self._write(lambda: _write_out(func, args, kwargs), outputs)
        result = run()
        self._remember(result, functools.partial(RecordedCall, name, func, args, kwargs), tensors)
        return result

    def refresh_all(self) -> None:
        """Call it at the end, since any view may be an output."""
        for tensor in list(self._aliases):
            self._refresh(tensor)

    def _alias(self, tensor: Tensor) -> _Alias:
        alias: _Alias = self._aliases.setdefault(tensor, _Alias(weakref.ref(tensor)))
        return alias

    def _remember(self, result: object, record: Callable[[Tensor], RecordedCall], tensors: list[Tensor]) -> None:
        calls: dict[int, RecordedCall] = {}  # by source
        for part, view in enumerate(as_tuple(result)):
            if isinstance(view, Tensor) and view not in self._aliases and not any(view is one for one in tensors):
                source = next((one for one in tensors if _share_memory(view, one)), None)
                if source is not None:
                    if id(source) not in calls:
                        calls[id(source)] = record(source)
                    self._add_view(view, source, calls[id(source)], part)

    def _add_view(self, view: Tensor, source: Tensor, call: RecordedCall, part: int = 0) -> None:
        self._aliases[view] = alias = _Alias(weakref.ref(view), source, call, part)
        self._alias(source).views.add(alias)

    def _refresh(self, tensor: Tensor) -> None:
        alias = self._aliases.get(tensor)
        if alias and alias.is_stale:
            self._refresh(alias.source)
            bind(tensor, alias.take(alias.source))
            alias.is_stale = False

    def _move_axes(self, run: Callable[[], Any], call: RecordedCall, tensor: Tensor) -> Any:
        """The tensor becomes a view of its former self."""
        if alias := self._aliases.get(tensor):
            before = tensor.detach()
            self._aliases[before], alias.tensor = alias, weakref.ref(before)
            for view in alias.views:
                view.source = before
            self._add_view(tensor, before, call)
        return run()

    def _write(self, run: Callable[[], Any], targets: list[Tensor]) -> Any:
        shared = [(target, self._aliases[target]) for target in targets if target in self._aliases]
        for target, alias in shared:
            if alias.source is not None:
                bind(target, target.clone())  # else the exporter writes it back too, if it was sliced on this line
        result = run()
        for tensor, alias in shared:
            self._written = alias
            alias.outdate_views()
            while alias.source is not None:
                bind(alias.source, _written_back(alias, tensor))
                tensor, parent = alias.source, self._aliases[alias.source]
                parent.outdate_views(alias)
                alias = parent
        return result


def _written_back(alias: _Alias, view: Tensor) -> Tensor:
    """Returns the view's source, with the view's values in their places."""
    source: Tensor = alias.source
    name, index = alias.call.name, alias.call.index
    repeats = any(step == 0 and size > 1 for step, size in zip(view.stride(), view.shape, strict=True))
    if repeats or view.dtype != source.dtype or name in ("as_strided", "unfold"):
        raise CheckError(f"the tracing exporter loses a write in place to the result of {name}", "Clone it first.")
    if RESHAPES.fullmatch(name) or (index is not None and _is_whole(index)):
        return view.reshape_as(source)
    if OWN_INVERSE.fullmatch(name):
        return alias.take(view)
    if index is not None and not _adds_axes(index):
        result = source.clone()
        result[index] = view
        return result
    return _scattered(source, alias.take, view)


def _scattered(tensor: Tensor, take: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    positions = take(torch.arange(tensor.numel(), device=tensor.device).reshape_as(tensor))
    return tensor.reshape(-1).scatter(0, positions.reshape(-1), values.expand_as(positions).reshape(-1)).view_as(tensor)


def _assign(run: Callable[[], Any], tensor: Tensor, index: Any, value: Any) -> None:
    values = as_tensor(value, tensor)
    while values.dim() > tensor[index].dim():
        values = values[0]
    result = values.expand_as(tensor) if _is_whole(index) else _scattered(tensor, lambda whole: whole[index], values)
    with untraced():
        run()
    bind(tensor, result)


def _write_out(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The exporter has no operators with `out`."""
    results = func(*args, **{key: value for key, value in kwargs.items() if key != "out"})
    with untraced():
        outputs = func(*args, **kwargs)
    for output, result in zip(as_tuple(outputs), as_tuple(results), strict=True):
        bind(output, result.to(output.dtype))
    return outputs


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return one.layout == other.layout == torch.strided and torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def _adds_axes(index: object) -> bool:
    """The exporter loses an assignment at such an index."""
    return any(part is None or part is True for part in as_tuple(index))


def _is_whole(index: object) -> bool:
    """The exporter has no operator for an assignment at such an index."""
    return all(part is Ellipsis for part in as_tuple(index))


def _is_assigned_back(written: _Alias, tensor: Tensor, index: object, value: object) -> bool:
    """Whether this is the last step of `x[index] += 1`, which has been written back already."""
    return written.tensor() is value and written.source is tensor and written.call.was_indexed_by(index)


def _are_apart(one: _Alias, other: _Alias) -> bool:
    """Whether two views of one tensor share no element at any size, as a fused projection's query and key do."""
    if one.call is other.call:
        return bool(SPLITS.fullmatch(one.call.name))
    first, second = one.call.index, other.call.index
    if not first or not second:
        return False
    for a, b in zip(first, second, strict=False):
        if a is None or b is None or a is Ellipsis or b is Ellipsis:
            if a is not b or len(first) != len(second) or _adds_axes(first + second):
                return False  # from here on they may index different axes
        elif max(_span(a)[0], _span(b)[0]) >= min(_span(a)[1], _span(b)[1]):
            return True
    return False


def _span(part: object) -> tuple[float, float]:
    """Returns bounds on the positions that an index selects, whatever the axis's size."""
    if type(part) is int and part >= 0:
        return part, part + 1
    start, stop = (part.start, part.stop) if isinstance(part, slice) else (None, None)
    return max(start, 0) if type(start) is int else 0, stop if type(stop) is int and stop >= 0 else math.inf
