"""Watches a model run, for the places where it turns sizes or data into Python values, which a trace freezes."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import Bug, CheckError, InputError
from triton_builder.sources.eager.call import Call, has_compiled_parts
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.verification.numbers import numbers_at_hand
from triton_builder.verification.sites import Site, callers, current_site

log = logging.getLogger(__name__)

Origin = Literal["size", "data"]

SIZE_READERS = {"shape", "size", "numel", "nelement"}
CONVERSIONS = {
    "bool",
    "int",
    "float",
    "index",
    "len",
    "item",
    "tolist",
    "numpy",
    "array",
    "is_nonzero",
    "equal",
    "allclose",
    "contains",
}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
REMAINDERS = {"mod", "remainder", "fmod"}
BOUNDS = {"clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "isin", "bucketize"}
DIVISIONS = {"floordiv", "floor_divide", *REMAINDERS}
LARGEST_TABLE = 64  # a constant with more elements is taken for weights
PRODUCTS = {"mul", "pow", "square", "div", "truediv", "matmul", "linear"}
Operands = dict[tuple[Site, int], tuple[float, float]]


@dataclass(frozen=True)
class Freeze:
    site: Site
    origin: Origin
    value: object


@dataclass(frozen=True)
class Mark:
    """A number that the model compares data with, clamps it to, divides it by or looks it up at."""

    value: float
    is_float: bool  # whether that data is


@dataclass
class Observation:
    outputs: Arrays = field(default_factory=dict)
    freezes: list[Freeze] = field(default_factory=list)
    # By site and by how often it had been reached: a size-like value, and what it was compared with or divided by.
    comparisons: Operands = field(default_factory=dict)
    remainders: Operands = field(default_factory=dict)
    guesses: Operands = field(default_factory=dict)  # comparisons that Python may make
    thresholds: list[float] = field(default_factory=list)  # numbers that data was compared with
    marks: list[Mark] = field(default_factory=list)
    out_of_range: tuple[Literal["overflows", "underflows"], Site] | None = None  # the first fp16 result that did
    path: int = 0  # a hash of the operations and their Python arguments: all that a trace would record
    operations: int = 0
    elements: int = 0  # written, with 32 multiply-adds counted as one more

    @property
    def data_freezes(self) -> list[Freeze]:
        return [freeze for freeze in self.freezes if freeze.origin == "data"]


def observe(call: Call, inputs: Arrays, device: str, *, tracing: bool = False) -> Observation:
    """Runs a model and records its operations. Uses of sizes are seen only with `tracing`, where sizes are tensors."""
    observer = _Observer(call.module)

    def run(*tensors: torch.Tensor) -> torch.Tensor:
        for tensor in tensors:
            observer.origins[tensor] = "data"
        # Tensor.__hash__ is the one conversion that no mode is told of.
        with observer, mock.patch.object(torch.Tensor, "__hash__", lambda tensor: observer.hashed(tensor)):
            outputs = call(dict(zip(inputs, tensors, strict=True)))
        if not tracing:
            observer.seen.outputs = to_arrays(outputs)
        return tensors[0]

    tensors = tuple(to_tensors(inputs, device).values())
    if tracing:
        torch.jit.trace(
            _Holder(call.module, run) if has_compiled_parts(call.module) else run, tensors, check_trace=False
        )
    else:
        run(*tensors)
    return observer.seen


def observe_trace(call: Call, inputs: Arrays, device: str) -> Observation:
    """Observes a model while tracing it.

    The result is empty if it cannot be traced. The export reports that, unless another route passes.
    """
    try:
        with reported_as(CheckError, "it cannot be traced"):
            return observe(call, inputs, device, tracing=True)
    except (CheckError, InputError) as error:
        log.debug("%s", error)
        return Observation()


def first_call(call: Call, inputs: Arrays, device: str, operator: str) -> Site | None:
    """Runs a model, and returns the site where it first calls the operator with this name."""
    names, sites = {id(layer): name for name, layer in call.module.named_modules()}, []

    class Finder(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(func, "__name__", "").strip("_") == operator.strip("_"):
                sites.append(current_site(names))
            return func(*args, **kwargs or {})

    with Finder():
        call(to_tensors(inputs, device))
    return next(iter(sites), None)


class _Holder(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, run: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.module, self._run = module, run

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._run(*tensors)


class _Observer(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.seen = Observation()
        self.origins = WeakIdKeyDictionary()
        self._names = {id(layer): name for name, layer in module.named_modules()}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        try:
            self._record(func, args, kwargs, result)
        except Exception as error:
            raise Bug(f"observing {func} failed: {type(error).__name__}: {error}") from error
        return result

    def _record(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, result: object) -> None:
        # A property arrives as the __get__ of its descriptor.
        name = getattr(func.__self__ if getattr(func, "__name__", "") == "__get__" else func, "__name__", "").strip("_")
        given, made = list(_leaves([args, kwargs], torch.Tensor)), list(_leaves(result, torch.Tensor))
        if not torch.jit.is_tracing():
            self._count(name, given, made)
            self._follow(name, [args, kwargs], result)
        if origins := {self.origins.get(tensor) for tensor in given} - {None}:
            origin: Origin = "data" if "data" in origins and name not in (*SIZE_READERS, "len") else "size"
            for tensor in given[:1] if name == "setitem" else made:
                self.origins[tensor] = origin
            self._note(name, origin, args, result)
            if origin == "data" and not torch.jit.is_tracing():
                self._mark(name, given, args, kwargs or {})

    def _count(self, name: str, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        self.seen.operations += 1
        self.seen.elements += sum(tensor.numel() for tensor in made) * (1 + _sum_length(name, given) // 32)
        halves = [tensor for tensor in made if tensor.dtype == torch.float16]
        if halves and given and not self.seen.out_of_range and _finite(given):
            if not _finite(halves):
                self.seen.out_of_range = "overflows", current_site(self._names)
            elif name in PRODUCTS and _zeros(halves) - _zeros(given) > 0.5:
                self.seen.out_of_range = "underflows", current_site(self._names)

    def _follow(self, name: str, arguments: object, result: object) -> None:
        plain = list(_leaves(arguments, int | float | slice))
        self.seen.path = hash((self.seen.path, name, repr(plain), result if isinstance(result, bool) else None))

    def _note(self, name: str, origin: Origin, args: tuple[Any, ...], result: object) -> None:
        if name in CONVERSIONS and not isinstance(result, torch.Tensor):
            value = result if isinstance(result, bool | int | float) else hash(repr(result))
            self._freeze(origin, value)
        elif name in COMPARISONS | REMAINDERS and len(args) == 2 and (other := _number(args[1])) is not None:
            if origin == "data":
                self.seen.thresholds.append(other)
            elif (size := _number(args[0])) is not None:
                found = self.seen.remainders if name in REMAINDERS else self.seen.comparisons
                site = current_site(self._names)
                found[site, sum(site == earlier for earlier, _ in found)] = size, other

    def _mark(self, name: str, given: list[torch.Tensor], args: object, kwargs: Mapping[str, Any]) -> None:
        if name == "embedding":
            numbers = list(_leaves(kwargs.get("padding_idx"), int))
        elif name in COMPARISONS or name in BOUNDS or name in DIVISIONS:
            tables = [one for one in given if one not in self.origins and one.numel() <= LARGEST_TABLE]
            numbers = list(_leaves([args, kwargs, [table.flatten().tolist() for table in tables]], int | float))
        else:
            return
        is_float = next(tensor for tensor in given if tensor in self.origins).is_floating_point()
        # Both sides of a threshold, and for a divisor the negative numbers too.
        steps = (0,) if is_float or name in ("eq", "ne", "isin", "embedding") else (0, 1, -1)
        signs = (1, -1) if name in DIVISIONS else (1,)
        values = (sign * (number + step) for number in numbers for step in steps for sign in signs)
        self.seen.marks += [Mark(value, is_float) for value in values if math.isfinite(value)]

    def hashed(self, tensor: torch.Tensor) -> int:
        """Hashes a tensor, and records a hashed size as frozen: in a trace it is a tensor, found in no dict or set."""
        if self.origins.get(tensor) == "size" and tensor.dim() == 0:
            self._freeze("size", int(tensor))
        return id(tensor)

    def _freeze(self, origin: Origin, value: object) -> None:
        self.seen.freezes.append(Freeze(site := current_site(self._names), origin, value))
        if isinstance(value, bool):
            return
        # What Python does with the value cannot be seen, but the numbers at hand are what it may be compared with.
        numbers = numbers_at_hand(callers()[0][0])
        if origin == "data":
            self.seen.thresholds += numbers
        elif isinstance(value, int | float):
            self.seen.guesses |= {(site, int(number)): (value, number) for number in numbers if number > 1}


def _sum_length(name: str, given: list[torch.Tensor]) -> int:
    """Estimates how many products are summed for each element of an operation's result."""
    if len(given) < 2 or given[1].dim() < 2:
        return 0
    if name.startswith(("linear", "conv")):
        return math.prod(given[1].shape[1:])
    return given[1].shape[-2] if name in ("matmul", "bmm", "mm", "scaled_dot_product_attention") else 0


def _leaves(value: object, kind: Any) -> Iterator[Any]:
    """Yields the nested values of a type. It runs for every operation, and is several times faster than pytree."""
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple | list | dict):
            yield from _leaves(item, kind)


def _number(value: object) -> float | None:
    if isinstance(value, torch.Tensor):
        return float(value) if value.dim() == 0 and not value.is_complex() else None
    return float(value) if isinstance(value, int | float) else None


def _finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors)


def _zeros(tensors: Iterable[torch.Tensor]) -> float:
    return sum(float((tensor == 0).float().mean()) for tensor in tensors)
