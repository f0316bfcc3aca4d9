"""Measures the error between two sets of outputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from triton_builder.core.cases import Array, Arrays, Case

MASK_FILL = -1e4
FEW_ELEMENTS = 16


class Mismatch(Exception):
    """An output is not the expected one."""

    def __init__(self, message: str, error: float | None = None) -> None:
        super().__init__(message)
        self.error = error  # if a wider tolerance could pass it

    @property
    def is_numeric(self) -> bool:
        return self.error is not None


class Tolerance:
    """A model's error limit. It tracks the range of limits that would have decided every comparison the same way."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.scales: Mapping[str, float] = {}
        self.magnitudes: Mapping[str, float] = {}  # of every output, since special values may give near zeros
        self.same_verdicts = (0.0, 1.0)

    def compare(
        self, got: Arrays, expected: Arrays, *, at_most: float = 1, scaled: bool = True, special: bool = False
    ) -> dict[str, float]:
        """Returns each output's error. Raises Mismatch above the limit, or above `at_most` if that is lower."""
        low, high = self.same_verdicts
        try:
            scales, floors = self.scales if scaled else None, self.magnitudes if special else None
            errors = compare(got, expected, min(self.limit, at_most), scales, floors)
        except Mismatch as mismatch:
            if mismatch.error is not None and mismatch.error <= at_most:
                self.same_verdicts = low, min(high, mismatch.error)
            raise
        self.same_verdicts = max(low, *errors.values()), high
        return errors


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
            arrays = (case.outputs[name].astype(np.float64) for case in cases)
            real = (array[np.isfinite(array) & (array > MASK_FILL)] for array in arrays)
            magnitudes[name] = float(np.median([np.sqrt(np.mean(array**2)) if array.size else 0 for array in real]))
    return magnitudes


def compare(
    got: Arrays,
    expected: Arrays,
    tolerance: float,
    scales: Mapping[str, float] | None = None,
    floors: Mapping[str, float] | None = None,
    random: Collection[str] = (),
) -> dict[str, float]:
    """Returns the error of each output. Raises Mismatch unless all are within the tolerance.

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
            finite = np.isfinite(want)
            # A model may well return -inf, for a masked logit. NaN equals nothing, so it never passes.
            if not np.isfinite(have[finite]).all() or (have[~finite] != want[~finite]).any():
                raise Mismatch(f"output '{name}' has NaN or infinite values")
            floor = (floors or (scales if want.size < FEW_ELEMENTS else None) or {}).get(name, 0)
            error = _relative_error(have[finite], want[finite], floor)
        elif want.dtype.kind == "O":
            for text, wanted in zip(have.flat, want.flat, strict=True):
                if text != wanted:
                    raise Mismatch(f"output '{name}' has {text!r:.200}, not {wanted!r:.200}")
            error = 0.0
        else:
            error = float(np.count_nonzero(have != want) / max(want.size, 1))
        if not error <= tolerance:
            count = "" if want.dtype.kind == "f" else f" ({round(error * want.size)} of {want.size} elements)"
            raise Mismatch(f"output '{name}' is off by {error:.2g}{count}, and the tolerance is {tolerance:.2g}", error)
        errors[name] = error
    return errors


def _require_same_kind(name: str, have: Array, want: Array) -> None:
    if (have.dtype, have.ndim) != (want.dtype, want.ndim):
        raise Mismatch(f"output '{name}' is {have.dtype} {list(have.shape)}, not like {want.dtype} {list(want.shape)}")
    if want.dtype.kind == "f" and (np.isnan(have).any() or (np.isinf(have).any() and not np.isinf(want).any())):
        raise Mismatch(f"output '{name}' has NaN or infinite values")


def _relative_error(have: Array, want: Array, floor: float) -> float:
    want = want.astype(np.float64)
    # A mask's fill value would dwarf every real error beside it.
    if (lowest := want.min(initial=0)) <= MASK_FILL and not (masked := want == lowest).all() and masked.sum() > 1:
        return max(_scaled_error(have[part], want[part], floor) for part in (masked, ~masked))
    return _scaled_error(have, want, floor)


def _scaled_error(have: Array, want: Array, floor: float) -> float:
    """Returns the larger of the relative norm error and the relative peak error.

    The norm catches small errors everywhere; the peak catches one bad element among millions.
    """
    difference = np.abs(have - want)
    peak = np.abs(want).max(initial=floor)
    if peak == 0:
        return float(difference.max(initial=0))
    norm = max(float(np.linalg.norm(want)), floor * want.size**0.5) or peak
    return float(max(float(np.linalg.norm(difference)) / norm, difference.max(initial=0) / peak))
