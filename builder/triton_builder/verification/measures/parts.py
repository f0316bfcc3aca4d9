"""Measures each part of a float output on its own scale, so that a large part cannot hide a wrong small one.

A part is one index of an axis, such as a channel, a field, a row or a position. Where an output's magnitudes fall into
separate bands, as logits and a mask's large values do, each band has parts of its own.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from triton_builder.core.axes import Axis
from triton_builder.core.cases import Array
from triton_builder.system.large_arrays import blocks, release_pages

SLACK = 2  # a part may have so many times the tolerance, since the worst of many is above their average
FEWEST_ELEMENTS = 16  # along an axis that varies, a smaller part may be near zero by chance
STUDIED_ELEMENTS = 2**22  # of the cases that show an output's bands and usual magnitudes
MOST_BANDS, VALLEY_DEPTH, FEWEST_IN_BAND = 4, 4, 4
FUNCTION_ERROR = 1e-6  # of a runtime's sigmoid, tanh or erf: an absolute error, however small the result
LARGEST_ERROR = 1e3  # stands for that of a part which should be all zeros

Key = tuple[int, int | None]  # a band and an axis; None for the whole band
Peaks = dict[Key, Array]  # the largest magnitude at each index of that axis


@dataclass(frozen=True)
class PartError:
    error: float
    place: str


@dataclass(frozen=True)
class Parts:
    """How one output divides into parts."""

    edges: Sequence[float]  # the magnitudes between its bands, ascending
    usual: Peaks  # over ordinary cases, along the axes that do not vary

    @classmethod
    def of(cls, shape: Sequence[Axis], answers: Sequence[Array]) -> Self:
        studied = _smallest([np.atleast_1d(answer) for answer in answers if answer.size])
        edges = _band_edges(studied)
        usual: Peaks = {}
        for answer in studied:
            for (band, axis), peaks in _peaks(answer, edges, banded_by=answer).items():
                if axis is None or isinstance(shape[axis], int):
                    usual[band, axis] = np.maximum(usual.get((band, axis), 0), peaks)
        return cls(edges, usual)

    def worst(self, have: Array, want: Array, rounding: Array | None = None) -> PartError:
        """Returns the largest relative error of any part.

        `rounding` is how far rounding may move each element. A part that is off by no more than that has no error.
        """
        worst = PartError(0, "")
        if not want.size:
            return worst
        magnitudes = _peaks(want, self.edges, banded_by=want)
        differences = _peaks(have, self.edges, banded_by=want, minus=want)
        allowed = None if rounding is None else _peaks(rounding, self.edges, banded_by=want)
        largest = max(float(peaks.max()) for peaks in magnitudes.values())
        negligible = FUNCTION_ERROR * (largest if 0 < largest < 1 else 1)  # an output may be tiny throughout
        for key, difference in differences.items():
            if key not in self.usual and want.size < FEWEST_ELEMENTS * len(difference):
                continue
            scale = np.maximum(magnitudes[key], self.usual.get(key, 0))
            errors = np.minimum(difference / np.maximum(scale, 1e-100), LARGEST_ERROR)
            errors[difference <= (negligible if allowed is None else np.maximum(allowed[key], negligible))] = 0
            index = int(errors.argmax())
            if errors[index] > worst.error:
                worst = PartError(float(errors[index]), self._place(key, index, scale[index]))
        return worst

    def _place(self, key: Key, index: int, scale: float) -> str:
        axis = key[1]
        place = "" if axis is None else f"at index {index} of axis {axis}, "
        return f"{place}among values of up to {scale:.2g}"


def _smallest(answers: Sequence[Array]) -> list[Array]:
    """Returns as many of the answers as fit the budget, and at least one."""
    ordered = sorted(answers, key=lambda answer: answer.size)
    totals = itertools.accumulate(answer.size for answer in ordered)
    return [answer for answer, total in zip(ordered, totals, strict=True) if total <= STUDIED_ELEMENTS] or ordered[:1]


def _band_edges(answers: Sequence[Array]) -> list[float]:
    """Finds the valleys in a histogram of magnitudes by powers of two.

    Values of one kind get ever rarer towards zero, so a count that rises again belongs to another kind.
    """
    counts: dict[int, int] = {}
    for magnitudes in (_magnitudes(answer[block]) for answer in answers for block in blocks(answer.shape)):
        exponents, found = np.unique(np.frexp(magnitudes[magnitudes > 0])[1], return_counts=True)
        for exponent, count in zip(exponents.tolist(), found.tolist(), strict=True):
            counts[exponent] = counts.get(exponent, 0) + count
    edges: list[float] = []
    summit, valley, valley_exponent = 0, math.inf, 0
    for exponent in range(max(counts, default=0), min(counts, default=0) - 1, -1):
        count = counts.get(exponent, 0)
        if valley * VALLEY_DEPTH <= summit and count >= max(valley * VALLEY_DEPTH, FEWEST_IN_BAND):
            edges.append(2.0**valley_exponent)
            summit, valley = count, math.inf
        elif count > summit:
            summit, valley = count, math.inf
        elif count <= valley:
            valley, valley_exponent = count, exponent
    return sorted(edges[: MOST_BANDS - 1])


def _peaks(values: Array, edges: Sequence[float], *, banded_by: Array, minus: Array | None = None) -> Peaks:
    """Returns the peaks of `values - minus` in each part. The magnitudes of `banded_by` decide each element's band."""
    axes = [axis for axis, length in enumerate(values.shape) if length > 1]
    peaks: Peaks = {}
    for block in blocks(values.shape):
        with np.errstate(invalid="ignore"):  # where both are infinite
            magnitudes = _magnitudes(values[block] if minus is None else values[block] - minus[block])
        for band, inside in enumerate(_by_band(magnitudes, banded_by[block], edges)):
            whole = peaks.setdefault((band, None), np.zeros(1))
            whole[0] = max(whole[0], inside.max())
            for axis in axes:
                along = peaks.setdefault((band, axis), np.zeros(values.shape[axis]))[block[axis]]
                np.maximum(along, inside.max(tuple(other for other in range(values.ndim) if other != axis)), out=along)
        release_pages()
    return peaks


def _by_band(values: Array, want: Array, edges: Sequence[float]) -> Iterator[Array]:
    """Yields the values once for each band, with zeros in place of those outside it."""
    if not edges:
        yield values
        return
    magnitudes = _magnitudes(want)
    for low, high in itertools.pairwise([0, *edges, math.inf]):
        yield np.where((magnitudes >= np.float64(low)) & (magnitudes < np.float64(high)), values, 0)


def _magnitudes(values: Array) -> Array:
    magnitudes = np.abs(values, dtype=np.promote_types(values.dtype, np.float32))
    magnitudes[~np.isfinite(magnitudes)] = 0
    return magnitudes
