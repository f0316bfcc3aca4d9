"""Measures the error between two sets of outputs."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from triton_builder.core.cases import Array, Arrays, Case
from triton_builder.system.large_arrays import pieces

MASK_FILL = -1e4
FEW_ELEMENTS = 16


class Mismatch(Exception):
    """An output is not the expected one."""

    def __init__(self, message: str, error: float | None = None, excess: float | None = None) -> None:
        super().__init__(message)
        self.error = error  # if a wider tolerance could pass it
        self.excess = excess  # how many times too large the error is, if a higher precision could mend it

    @property
    def is_numeric(self) -> bool:
        return self.error is not None


def usual_scales(cases: Sequence[Case]) -> dict[str, float]:
    """Returns the usual magnitude of each output with few elements, which can be near zero by chance.

    Its error is also measured against that magnitude.
    """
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
    sums = _Difference()
    for (piece,) in pieces(array):
        sums.add(piece, piece, np.isfinite(piece) & (piece > MASK_FILL))
    return sums.expected_norm / math.sqrt(max(sums.count, 1))


def compare(
    got: Arrays,
    expected: Arrays,
    tolerance: float,
    scales: Mapping[str, float] | None = None,
    floors: Mapping[str, float] | None = None,
    random: Collection[str] = (),
    limits: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Returns the error of each output. Raises Mismatch unless all are within their `limits`, or the tolerance.

    An output's magnitude counts as at least its `floors` entry, or with few elements its `scales` entry. Outputs that
    are `random` follow other noise, which may decide their lengths too, so they need only be of the same kind.
    """
    errors = {}
    for name, want in expected.items():
        have = got.get(name)
        if have is None:
            raise Mismatch(f"output '{name}' is missing")
        if name in random:
            _require_same_kind(name, have, want)
            errors[name] = 0.0
            continue
        if (have.dtype, have.shape) != (want.dtype, want.shape):
            raise Mismatch(f"output '{name}' is {have.dtype} {list(have.shape)}, not {want.dtype} {list(want.shape)}")
        if want.dtype.kind == "f":
            floor = (floors or (scales if want.size < FEW_ELEMENTS else None) or {}).get(name, 0)
            error = _relative_error(name, have, want, floor)
        elif want.dtype.kind == "O":
            for text, wanted in zip(have.flat, want.flat, strict=True):
                if text != wanted:
                    raise Mismatch(f"output '{name}' has {text!r:.200}, not {wanted!r:.200}")
            error = 0.0
        else:
            error = sum(int(np.count_nonzero(got != wanted)) for got, wanted in pieces(have, want)) / max(want.size, 1)
        if not error <= (limit := (limits or {}).get(name, tolerance)):
            count = "" if want.dtype.kind == "f" else f" ({round(error * want.size)} of {want.size} elements)"
            raise Mismatch(
                f"output '{name}' is off by {error:.2g}{count}, and the tolerance is {limit:.2g}",
                error,
                error / max(limit, 1e-30),
            )
        errors[name] = error
    return errors


def _require_same_kind(name: str, have: Array, want: Array) -> None:
    if (have.dtype, have.ndim) != (want.dtype, want.ndim):
        raise Mismatch(f"output '{name}' is {have.dtype} {list(have.shape)}, not like {want.dtype} {list(want.shape)}")
    if want.dtype.kind == "f" and (np.isnan(have).any() or (np.isinf(have).any() and not np.isinf(want).any())):
        raise Mismatch(f"output '{name}' has NaN or infinite values")


def _relative_error(name: str, have: Array, want: Array, floor: float) -> float:
    lowest = min((float(piece.min(initial=0, where=np.isfinite(piece))) for (piece,) in pieces(want)), default=0)
    whole, filled, rest = _Difference(), _Difference(), _Difference()
    for got, wanted in pieces(have, want):
        finite = np.isfinite(wanted)
        # A model may well return -inf, for a masked logit. NaN equals nothing, so it never passes.
        if not np.isfinite(got[finite]).all() or (got[~finite] != wanted[~finite]).any():
            raise Mismatch(f"output '{name}' has NaN or infinite values", excess=math.inf)
        whole.add(got, wanted, finite)
        if lowest <= MASK_FILL:
            filled.add(got, wanted, wanted == lowest)
            rest.add(got, wanted, finite & (wanted != lowest))
    # A mask's fill value would dwarf every real error beside it.
    return max(part.error(floor) for part in ((filled, rest) if filled.count > 1 and rest.count else (whole,)))


@dataclass
class _Difference:
    """Sums over the pieces of an output."""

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

    def error(self, floor: float) -> float:
        """Returns the larger of the relative norm error and the relative peak error.

        The norm catches small errors everywhere; the peak catches one bad element among millions.
        """
        if (peak := max(self.expected_peak, floor)) == 0:
            return float(self.peak)
        norm = max(self.expected_norm, floor * self.count**0.5) or peak
        return float(max(self.norm / norm, self.peak / peak))
