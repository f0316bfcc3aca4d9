"""Watches a model run, for the places where it turns sizes or data into Python values, which a trace freezes."""

import dis
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import Bug, CheckError, InputError
from triton_builder.core.evidence import FrozenKind
from triton_builder.sources.eager.call import Call, has_compiled_parts
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.verification.traces.conversions import Key, Keys, is_conversion, operator_name
from triton_builder.verification.traces.numbers import numbers_at_hand
from triton_builder.verification.traces.observation import Derivation, Freeze, Mark, Observation
from triton_builder.verification.traces.sites import Site, callers, current_site
from triton_builder.verification.traces.tables import note_embeddings, note_lookup
from triton_builder.verification.traces.taint import Taint, Taints, leaves

log = logging.getLogger(__name__)

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
REMAINDERS = {"mod", "remainder", "fmod"}
BOUNDS = {"clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "isin", "bucketize"}
DIVISIONS = {"floordiv", "floor_divide", *REMAINDERS}
NAN_TESTS = {"isnan", "isfinite", "nan_to_num", "nansum", "nanmean", "nanmedian", "nanquantile", "fmax", "fmin"}
LARGEST_TABLE = 64  # a constant with more elements is taken for weights
PRODUCTS = {"mul", "pow", "square", "div", "truediv", "matmul", "linear"}
MESSAGE_OPERATIONS = 12  # as many as an error's message may take to compute


def observe(call: Call, inputs: Arrays, device: str) -> Observation:
    """Runs a model and records its operations. Uses of sizes are not seen, since only a trace makes tensors of them."""
    observer = _Observer(call, list(inputs), {})
    observer.seen.outputs = to_arrays(observer.run(*to_tensors(inputs, device).values()))
    note_embeddings(observer.seen.tables, call.module)
    return observer.seen


def observe_trace(call: Call, inputs: Arrays, device: str, forced: Mapping[Key, object] | None = None) -> Observation:
    """Observes a model while tracing it. The conversions in `forced` give those values in place of their own.

    If it cannot be traced, the result has no graph, and says why.
    """
    observer = _Observer(call, list(inputs), forced or {})

    def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(observer.run(*tensors).values())

    try:
        with reported_as(CheckError, "it cannot be traced"):
            traceable = _Holder(call.module, run) if has_compiled_parts(call.module) else run
            traced = torch.jit.trace(traceable, tuple(to_tensors(inputs, device).values()), check_trace=False)
    except (CheckError, InputError) as error:
        log.debug("%s", error)
        if not observer.has_returned:
            observer.seen.failure = error.message
        return observer.seen
    if observer.seen.freezes:
        observer.seen.traced = traced
    return observer.seen


def first_call(call: Call, inputs: Arrays, device: str, operator: str) -> Site | None:
    """Runs a model, and returns the site where it first calls the operator with this name."""
    names, sites = {id(layer): name for name, layer in call.module.named_modules()}, []

    class Finder(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
            if operator_name(func) == operator.strip("_"):
                sites.append(current_site(names))
            return func(*args, **kwargs or {})

    with Finder():
        call(to_tensors(inputs, device))
    return next(iter(sites), None)


class _Holder(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, run: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.module, self._run = module, run

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._run(*tensors)


class _Observer(TorchFunctionMode):
    def __init__(self, call: Call, inputs: list[str], forced: Mapping[Key, object]) -> None:
        super().__init__()
        self.seen = Observation()
        self._call, self._inputs, self._forced = call, inputs, forced
        self._taints, self._keys, self._derivations = Taints(), Keys(), WeakIdKeyDictionary()
        self._names = {id(layer): name for name, layer in call.module.named_modules()}
        self._since_forced = math.inf  # operations
        self.has_returned = False

    def run(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        for tensor in tensors:
            self._taints[tensor] = Taint.DATA
        try:
            # Tensor.__hash__ is the one conversion that no mode is told of.
            with self, mock.patch.object(torch.Tensor, "__hash__", lambda tensor: self._hashed(tensor)):
                outputs = self._call(dict(zip(self._inputs, tensors, strict=True)))
        except Exception as error:
            is_own = isinstance(error, LookupError) or _is_raised_by_statement(error)
            self.seen.refused = is_own and self._since_forced <= MESSAGE_OPERATIONS
            raise
        self.has_returned = True
        self.seen.data_outputs = {name for name, tensor in outputs.items() if Taint.DATA in self._taints[tensor]}
        return outputs

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        since, self._since_forced = self._since_forced, math.inf  # an operator's error is not the model's own
        result, name = func(*args, **kwargs or {}), operator_name(func)
        self._since_forced = since + 1
        key = self._keys.next() if is_conversion(name, result) else None
        try:
            self._record(name, key, args, kwargs or {}, result)
        except Exception as error:
            raise Bug(f"observing {func} failed: {type(error).__name__}: {error}") from error
        if key is None or key not in self._forced:
            return result
        self._since_forced = 0
        return self._forced[key]

    def _record(self, name: str, key: Key | None, args: Any, kwargs: Mapping[str, Any], result: object) -> None:
        given, made = list(leaves([args, kwargs], torch.Tensor)), list(leaves(result, torch.Tensor))
        if not torch.jit.is_tracing():
            self._count(name, given, made)
            self._follow(name, [args, kwargs], result)
        if not (taint := self._taints.spread(name, args, given, made)):
            return
        if key:
            self._freeze(key, taint, result, given[0])
        elif Taint.DATA not in taint:
            self._derive(name, args, given, made)
        else:
            if name in COMPARISONS | REMAINDERS and len(args) == 2 and (other := _number(args[1])) is not None:
                self.seen.thresholds.append(other)
            if not torch.jit.is_tracing():
                self._mark(name, given, args, kwargs)
                self.seen.handles_nan |= name in NAN_TESTS or (name in ("eq", "ne") and _is_self_comparison(args))
                note_lookup(self.seen.tables, name, args, kwargs, self._taints)

    def _count(self, name: str, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        self.seen.operations += 1
        activations = [one for one in (*given, *made) if one.layout == torch.strided and not one.requires_grad]
        storages = {storage.data_ptr(): storage.nbytes() for storage in (one.untyped_storage() for one in activations)}
        self.seen.working_sets.append(sum(storages.values()))
        self.seen.elements += sum(tensor.numel() for tensor in made) * (1 + _sum_length(name, given) // 32)
        halves = [tensor for tensor in made if tensor.dtype == torch.float16]
        if halves and given and not self.seen.out_of_range and _finite(given):
            if not _finite(halves):
                self.seen.out_of_range = "overflows", current_site(self._names)
            elif name in PRODUCTS and _zeros(halves) - _zeros(given) > 0.5:
                self.seen.out_of_range = "underflows", current_site(self._names)

    def _follow(self, name: str, arguments: object, result: object) -> None:
        plain = list(leaves(arguments, int | float | slice))
        self.seen.path = hash((self.seen.path, name, repr(plain), result if isinstance(result, bool) else None))

    def _derive(self, name: str, args: Any, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        """Records a step of arithmetic on sizes."""
        if len(made) != 1 or made[0].dim():
            return
        earlier = (self._derivations.get(tensor, Derivation()) for tensor in given)
        derivation = Derivation(tuple(dict.fromkeys(one for step in earlier for one in step.remainders)))
        if name in COMPARISONS | REMAINDERS and len(args) == 2:
            size, other = map(_number, args)
            if size is not None and other is not None:
                derivation = self._compare(name, size, other, derivation)
        self._derivations[made[0]] = derivation

    def _compare(self, name: str, size: float, other: float, before: Derivation) -> Derivation:
        found, site = self.seen.remainders if name in REMAINDERS else self.seen.comparisons, current_site(self._names)
        found[site, sum(site == earlier for earlier, _ in found)] = size, other
        if name in REMAINDERS:
            return Derivation((*before.remainders, (size, other)))
        return Derivation(before.remainders, size - other, name in ("eq", "ne"))

    def _mark(self, name: str, given: list[torch.Tensor], args: object, kwargs: Mapping[str, Any]) -> None:
        if name == "embedding":
            numbers = list(leaves(kwargs.get("padding_idx"), int))
        elif name in COMPARISONS or name in BOUNDS or name in DIVISIONS:
            tables = [one for one in given if not self._taints[one] and one.numel() <= LARGEST_TABLE]
            numbers = list(leaves([args, kwargs, [table.flatten().tolist() for table in tables]], int | float))
        else:
            return
        is_float = next(tensor for tensor in given if self._taints[tensor]).is_floating_point()
        # Both sides of a threshold, and for a divisor the negative numbers too.
        steps = (0,) if is_float or name in ("eq", "ne", "isin", "embedding") else (0, 1, -1)
        signs = (1, -1) if name in DIVISIONS else (1,)
        values = (sign * (number + step) for number in numbers for step in steps for sign in signs)
        self.seen.marks += [Mark(value, is_float) for value in values if math.isfinite(value)]

    def _hashed(self, tensor: torch.Tensor) -> int:
        """Hashes a tensor, and records a hashed size as frozen: in a trace it is a tensor, found in no dict or set."""
        if self._taints[tensor] == Taint.SIZE and tensor.dim() == 0:
            with torch._C.DisableTorchFunction():
                self._freeze(self._keys.next(), Taint.SIZE, int(tensor), tensor)
        return id(tensor)

    def _freeze(self, key: Key, taint: Taint, value: object, tensor: torch.Tensor) -> None:
        site, derivation = current_site(self._names), self._derivations.get(tensor, Derivation())
        # What Python does with a number cannot be seen, but those at hand are what it may be compared with.
        # A value of the data may be handed back to a caller first.
        frames = [frame for frame, _ in callers()[: len(key[0]) if Taint.DATA in taint else 1]]
        numbers = [] if isinstance(value, bool) else numbers_at_hand(frames)
        if Taint.DATA in taint:
            self.seen.thresholds += numbers
        elif isinstance(value, bool):
            if tensor.dtype != torch.bool and (size := _number(tensor)) is not None:  # as in `if size % 2:`
                derivation = self._compare("ne", size, 0, derivation)
        elif isinstance(value, int | float):
            self.seen.guesses |= {(site, int(number)): (value, number) for number in numbers if number > 1}
        self.seen.freezes.append(Freeze(site, key, _kind(taint, value), value, tuple(numbers), derivation))


def _kind(taint: Taint, value: object) -> FrozenKind:
    if Taint.NOISE in taint:
        return "noise"
    if taint & (Taint.DATA | Taint.COUNT):
        return "data"
    return "size condition" if isinstance(value, bool) else "size"


def _is_self_comparison(args: Any) -> bool:
    return len(args) == 2 and args[0] is args[1]


def _is_raised_by_statement(error: Exception) -> bool:
    """Whether `raise` or `assert` raised it, and not a step that failed."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def _sum_length(name: str, given: list[torch.Tensor]) -> int:
    """Estimates how many products are summed for each element of an operation's result."""
    if len(given) < 2 or given[1].dim() < 2:
        return 0
    if name.startswith(("linear", "conv")):
        return math.prod(given[1].shape[1:])
    return given[1].shape[-2] if name in ("matmul", "bmm", "mm", "scaled_dot_product_attention") else 0


def _number(value: object) -> float | None:
    if isinstance(value, torch.Tensor):
        return float(value) if value.dim() == 0 and not value.is_complex() else None
    return float(value) if isinstance(value, int | float) else None


def _finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors)


def _zeros(tensors: Iterable[torch.Tensor]) -> float:
    return sum(float((tensor == 0).float().mean()) for tensor in tensors)
