"""Finds sizes and values that take a model down the other side of its observed branches."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.contract import Dim, Sizes
from triton_builder.spec.schema import Input
from triton_builder.verification.cases.sizes import sizes_around
from triton_builder.verification.traces.observation import Observation
from triton_builder.verification.traces.sites import Site

MOST_PER_DIM = 24
MOST_PER_PAIR = 12
MOST_THRESHOLDS = 8

Point = tuple[int, float, float]  # a dim's size, the value that the model derived from it, and the other operand


def sizes_at_comparisons(
    dims: Mapping[str, Dim], usual: Sizes, trace_at: Callable[[Sizes], Observation]
) -> Iterator[tuple[Site, Sizes]]:
    """Yields the sizes around each point where a comparison of sizes flips.

    The compared value may be an inner size, as after a stride, so it is interpolated between the dim's ends.
    """
    here = trace_at(usual)
    if not (here.comparisons or here.remainders or here.freezes):
        return
    far_ends: dict[str, tuple[int, Observation]] = {}
    for name, dim in dims.items():
        seen = {usual[name]: here}
        seen |= {size: trace_at(usual | {name: size}) for size in {dim.min, dim.max} - seen.keys()}
        found: dict[int, Site] = {}
        for site, point, slope in _turning_points(seen):
            reach = min(math.ceil(1 / abs(slope * dim.step)), 4)
            for size in sizes_around(dim, point, reach):
                found.setdefault(size, site)
        yield from ((site, usual | {name: size}) for size, site in list(found.items())[:MOST_PER_DIM])
        far = max(seen, key=lambda size: abs(size - usual[name]))
        far_ends[name] = far, seen[far]
    for first, second in itertools.combinations(dims, 2):
        (first_end, at_first), (second_end, at_second) = far_ends[first], far_ends[second]
        follow_both = [key for key in here.comparisons if _moves(key, here, at_first) and _moves(key, here, at_second)]
        if not follow_both:
            continue
        ends = {first: first_end, second: second_end}
        at_both = trace_at(usual | ends)
        for key in follow_both:
            if key in at_both.comparisons:
                gaps = [_gap(observation, key) for observation in (here, at_first, at_second, at_both)]
                yield from ((key[0], usual | sizes) for sizes in _joint_solutions(dims, usual, ends, gaps))


def _gap(seen: Observation, key: tuple[Site, int]) -> float:
    value, other = seen.comparisons[key]
    return value - other


def _moves(key: tuple[Site, int], here: Observation, there: Observation) -> bool:
    return key in there.comparisons and _gap(here, key) != _gap(there, key)


def _joint_solutions(dims: Mapping[str, Dim], usual: Sizes, ends: Sizes, gaps: Sequence[float]) -> list[Sizes]:
    """Returns sizes at which a comparison that depends on two dims, as of an area, has equal operands.

    `gaps` are the operands' differences at `usual`, with each dim at its end, and with both. In between, it counts
    as bilinear. Equal sizes come first, with their neighbours, since a stride makes that inexact.
    """
    (first, first_end), (second, second_end) = ends.items()
    here, at_first, at_second, at_both = gaps
    solutions = []
    for size in dims[first].sizes:
        along = (size - usual[first]) / (first_end - usual[first])
        # With the first dim at this size: the gaps at the second dim's usual size, and at its end.
        near = here + along * (at_first - here)
        far = at_second + along * (at_both - at_second)
        if near == far:
            continue
        crossing = usual[second] + near / (near - far) * (second_end - usual[second])
        if math.isfinite(crossing):
            nearest = sizes_around(dims[second], crossing, reach=0)
            solutions += [(abs(other - crossing), size, other) for other in nearest]
    if not solutions:
        return []
    middle = min(solutions, key=lambda one: abs(one[1] - one[2]))[1]
    pairs = [(size, size) for size in sizes_around(dims[first], middle, reach=2) if size in dims[second].sizes]
    pairs += [(size, other) for _, size, other in sorted(solutions)]
    return [{first: size, second: other} for size, other in pairs[:MOST_PER_PAIR]]


def _turning_points(seen: Mapping[int, Observation]) -> Iterator[tuple[Site, float, float]]:
    for kind, solve in (("comparisons", _crossing), ("remainders", _next_multiple), ("guesses", _crossing)):
        lines: dict[tuple[Site, int], list[Point]] = {}
        for size, observation in sorted(seen.items()):
            for key, (value, other) in getattr(observation, kind).items():
                lines.setdefault(key, []).append((size, value, other))
        for (site, _), line in lines.items():
            if solved := solve(line):
                yield site, *solved


def _crossing(line: Sequence[Point]) -> tuple[float, float] | None:
    """Returns the size at which the two operands are equal, and the slope of their difference."""
    (start, value, other), (end, last_value, last_other) = line[0], line[-1]
    if start == end:  # reached at one size only: all that can be told is whether it is the dim itself
        return (other, 1) if value == start else None
    slope = ((last_value - last_other) - (value - other)) / (end - start)
    return (start - (value - other) / slope, slope) if slope and math.isfinite(slope) else None


def _next_multiple(line: Sequence[Point]) -> tuple[float, float] | None:
    _, value, divisor = line[0]
    multiple = divisor * math.ceil(value / divisor) if divisor else 0
    return _crossing([(size, value, multiple) for size, value, _ in line])


def other_values(
    inputs: Arrays, declared: Mapping[str, Input], sizes: Sizes, thresholds: Sequence[float]
) -> Iterator[Arrays]:
    """Yields variants with one input at a time at its extremes, or past a number that the model compares data with."""
    marks = [mark for mark in dict.fromkeys(thresholds) if math.isfinite(mark)][:MOST_THRESHOLDS]
    for name, array in inputs.items():
        if mask := declared[name].mask:
            yield inputs | {name: np.full_like(array, mask == "attention")}
            continue
        is_float = array.dtype.kind == "f"
        bounds = declared[name].range_at(sizes) or (None if is_float or declared[name].link else (0, 1))
        if bounds is None and not is_float:
            continue
        tried = {hash(array.tobytes())}
        for variant in _variants(array.astype(np.float64), [*(bounds or ()), *marks]):
            values = np.asarray(np.clip(variant, *bounds) if bounds else variant, array.dtype)
            if (mark := hash(values.tobytes())) not in tried:  # within bounds, many come to the same
                tried.add(mark)
                yield inputs | {name: values}


def _variants(values: Array, marks: Sequence[float]) -> Iterator[Array]:
    yield from (np.abs(values), -np.abs(values), values * 0)
    yield from (values * scale for scale in (0.1, 10, 1e-3, 1e3))
    for mark in marks:
        yield np.full_like(values, mark)
        yield from (values + side * (2 * abs(mark) + 4) for side in (1, -1))
