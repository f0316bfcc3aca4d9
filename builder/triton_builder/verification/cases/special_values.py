"""Makes the inputs that real traffic holds and noise does not: silence, padding, repeats and special tokens."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.contract import BATCH, Dim, Sizes
from triton_builder.spec.schema import Input, Model
from triton_builder.verification.cases.sizes import sizes_to_export
from triton_builder.verification.traces.observation import Observation

RULE_OUT = "If clients never send such values, rule them out with the input's 'range'."
SMALL_SIZE = 16
MOST_INTEGER_MARKS, MOST_FLOAT_MARKS = 32, 4  # a float that an inner layer is compared with says little of the input
LARGEST_FLOAT_MARK = float(np.finfo(np.float16).max)  # a larger one stands for infinity
MOST_SINGLE_CHANGES = 32
SCALES = {"small values": 1e-3, "large values": 10}
LOW, HIGH = "the low end of the range", "the high end of the range"

Patterns = dict[str, Array]


def small_sizes(dims: dict[str, Dim]) -> Sizes:
    """Returns the fewest rows, and other sizes that are cheap but leave room for a run of padding."""
    return {
        name: dims[name].min
        if name == BATCH
        else next(size for size in dims[name].sizes if size >= min(usual, SMALL_SIZE))
        for name, usual in sizes_to_export(dims).items()
    }


def special_inputs(model: Model, usual: Arrays, sizes: Sizes, observed: Observation) -> Iterator[tuple[str, Arrays]]:
    """Yields each pattern in all inputs that can hold it, and then in one input at a time. No two are equal."""
    by_input = {name: _patterns(model, name, array, sizes, observed) for name, array in usual.items()}
    kinds = dict.fromkeys(kind for patterns in by_input.values() for kind in patterns)
    together = [(kind, {name: one[kind] for name, one in by_input.items() if kind in one}) for kind in kinds]
    # In turn, so that a model with many inputs gets its first patterns in all of them.
    singly = [(kind, {name: array}) for kind, arrays in together if len(arrays) > 1 for name, array in arrays.items()]
    seen = {_digest(usual)}
    for kind, changed in (*together, *itertools.islice(singly, MOST_SINGLE_CHANGES)):
        if (digest := _digest(usual | changed)) not in seen:
            seen.add(digest)
            yield f"{kind} in {', '.join(map(repr, changed))}", usual | changed


def range_ends(model: Model, usual: Arrays, sizes: Sizes) -> Iterator[tuple[str, Arrays]]:
    """Yields every float input that has a range at each end of it."""
    ranges = {name: model.inputs[name].range_at(sizes) for name, array in usual.items() if array.dtype.kind == "f"}
    for end, kind in enumerate((LOW, HIGH)):
        if changed := {name: np.full_like(usual[name], bounds[end]) for name, bounds in ranges.items() if bounds}:
            yield f"{kind} in {', '.join(map(repr, changed))}", usual | changed


def _patterns(model: Model, name: str, array: Array, sizes: Sizes, observed: Observation) -> Patterns:
    declared, is_float = model.inputs[name], array.dtype.kind == "f"
    if declared.mask:
        return _masks(declared, array)
    bounds = declared.range_at(sizes)
    # Another model decides what a linked input holds, and only the user knows which integers go with the examples.
    is_supplied = (model.example_function or model.example_files) and not is_float and not bounds
    if declared.link or not array.size or is_supplied or array.dtype.kind == "O":
        return {}
    low, high = bounds or ((-np.inf, np.inf) if is_float else (0, 1))
    fills: dict[str, float] = {"zeros": 0} if low <= 0 <= high else {}
    fills |= {LOW: low, HIGH: high} if np.isfinite(low) else {}
    patterns = {kind: np.full_like(array, value) for kind, value in fills.items()}
    if axes := _sequence_axes(model, name):
        pad = 0 if low <= 0 <= high else low
        patterns["padding at the end"] = _with_run(array, axes, pad, at_end=True)
        patterns["padding at the start"] = _with_run(array, axes, pad, at_end=False)
        patterns["one value"] = np.full_like(array, array.flat[0])
        patterns["repeated values"] = array.take(np.arange(array.shape[axes[0]]) // 2, axes[0])
    if is_float:
        patterns |= {kind: np.clip(array * scale, low, high) for kind, scale in SCALES.items()}
    if is_float and observed.handles_nan:
        patterns |= {"NaN": _sprinkled(array, np.nan), "one NaN": _with_one(array, np.nan)}
    marks = (mark for mark in observed.marks if mark.is_float == is_float)
    values = dict.fromkeys(mark.value for mark in marks if low <= mark.value <= high)
    for value in itertools.islice(values, MOST_FLOAT_MARKS if is_float else MOST_INTEGER_MARKS):
        if not is_float or abs(value) <= LARGEST_FLOAT_MARK:
            patterns[f"the value {value:.10g}"] = _sprinkled(array, value)
    return {kind: np.asarray(values, array.dtype) for kind, values in patterns.items()}


def _masks(declared: Input, array: Array) -> Patterns:
    steps = np.arange(length := array.shape[-1])
    tokens = {
        "no padding": steps >= 0,
        "padding at the end": steps < (length + 1) // 2,
        "padding at the start": steps >= length // 2,
        "one token": steps < 1,
    }
    return {
        kind: np.broadcast_to(row == (declared.mask == "attention"), array.shape).astype(array.dtype)
        for kind, row in tokens.items()
    }


def _sequence_axes(model: Model, name: str) -> list[int]:
    """Returns the axes along which an input would be padded: those that vary, or else its last."""
    shape = model.batch_first_shape(name)
    others = [axis for axis, size in enumerate(shape) if size != BATCH]
    return [axis for axis in others if isinstance(shape[axis], str)] or others[-1:]


def _with_run(array: Array, axes: Sequence[int], value: float, *, at_end: bool) -> Array:
    padded = array.copy()
    for axis in axes:
        half = array.shape[axis] // 2
        np.moveaxis(padded, axis, 0)[slice(array.shape[axis] - half, None) if at_end else slice(half)] = value
    return padded


def _sprinkled(array: Array, value: float) -> Array:
    marked = array.copy()
    marked.flat[min(1, array.size - 1) :: 3] = value
    return marked


def _with_one(array: Array, value: float) -> Array:
    marked = array.copy()
    marked.flat[array.size // 2] = value
    return marked


def _digest(inputs: Arrays) -> int:
    return hash(tuple(array.tobytes() for array in inputs.values()))
