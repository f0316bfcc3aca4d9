"""Measures the relative error of a whole float output."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from triton_builder.core.cases import Array, Case
from triton_builder.system.large_arrays import pieces

MASK_FILL = -1e4
FEW_ELEMENTS = 16


def relative_error(have: Array, want: Array, least_magnitude: float = 0, *, by_norm: bool = False) -> float:
    """Returns the larger of the relative norm error and the relative peak error, or `by_norm` the first alone.

    The norm catches small errors everywhere; the peak catches one bad element among millions. The error is infinite
    unless the two have their infinite values in the same places, and no NaN.
    """
    lowest = min((float(piece.min(initial=0, where=np.isfinite(piece))) for (piece,) in pieces(want)), default=0)
    whole, filled, rest = _Sums(), _Sums(), _Sums()
    for got, wanted in pieces(have, want):
        finite = np.isfinite(wanted)
        # A model may well return -inf, for a masked logit. NaN equals nothing, so it never passes.
        if not np.isfinite(got[finite]).all() or (got[~finite] != wanted[~finite]).any():
            return math.inf
        whole.add(got, wanted, finite)
        if lowest <= MASK_FILL:
            filled.add(got, wanted, wanted == lowest)
            rest.add(got, wanted, finite & (wanted != lowest))
    if filled.count > 1 and rest.count:  # a mask's fill value would dwarf every real error beside it
        return max(filled.error(least_magnitude, by_norm), rest.error(least_magnitude, by_norm))
    return whole.error(least_magnitude, by_norm)


def least_cosine(have: Array, want: Array) -> float:
    have, want = (np.where(np.isfinite(want), array, 0).astype(np.float64) for array in (have, want))
    norms = [np.linalg.norm(array, axis=-1) for array in (have, want)]
    cosines = (have * want).sum(-1) / np.maximum(norms[0] * norms[1], 1e-300)
    return float(np.where((norms[0] == 0) & (norms[1] == 0), 1, cosines).min(initial=1))


def divergences(have: Array, want: Array) -> Array:
    """Returns the KL divergence, in nats, of each vector of logits along the last axis from the expected one."""
    log_have, log_want = _log_softmax(have), _log_softmax(want)
    is_possible = np.isfinite(log_want)
    gaps = np.subtract(log_want, log_have, where=is_possible, out=np.zeros_like(log_want))
    return np.asarray((np.exp(log_want) * gaps).sum(-1))


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def usual_scales(cases: Sequence[Case]) -> dict[str, float]:
    """Returns the usual magnitude of each output with few elements, which can be near zero by chance."""
    few = [name for name in cases[0].outputs if any(case.outputs[name].size < FEW_ELEMENTS for case in cases)]
    return usual_magnitudes(cases, few)


def usual_magnitudes(cases: Sequence[Case], names: Iterable[str]) -> dict[str, float]:
    """Returns the median of each float output's root mean square."""
    magnitudes = {}
    for name in names:
        if cases[0].outputs[name].dtype.kind == "f":
            magnitudes[name] = float(np.median([_root_mean_square(case.outputs[name]) for case in cases]))
    return magnitudes


def _root_mean_square(array: Array) -> float:
    sums = _Sums()
    for (piece,) in pieces(array):
        sums.add(piece, piece, np.isfinite(piece) & (piece > MASK_FILL))
    return sums.expected_norm / math.sqrt(max(sums.count, 1))


@dataclass
class _Sums:
    """The norms and peaks of the difference and of the expected values, over the pieces of an output."""

    count: int = 0
    norm: float = 0
    peak: float = 0
    expected_norm: float = 0
    expected_peak: float = 0

    def add(self, have: Array, want: Array, chosen: Array) -> None:
        want = want[chosen].astype(np.float64)
        difference = have[chosen] - want
        self.count += want.size
        self.norm = math.hypot(self.norm, np.linalg.norm(difference))
        self.peak = max(self.peak, np.abs(difference).max(initial=0))
        self.expected_norm = math.hypot(self.expected_norm, np.linalg.norm(want))
        self.expected_peak = max(self.expected_peak, np.abs(want).max(initial=0))

    def error(self, least_magnitude: float, by_norm: bool) -> float:
        peak = max(self.expected_peak, least_magnitude)
        if peak == 0:
            return float(self.peak)
        norm = max(self.expected_norm, least_magnitude * self.count**0.5) or peak
        return float(self.norm / norm if by_norm else max(self.norm / norm, self.peak / peak))
