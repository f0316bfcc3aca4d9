"""How far one set of outputs is from another."""

import numpy as np

from triton_builder.cases import Array, Arrays


class Mismatch(Exception):
    """An output is not the expected one."""


def compare(got: Arrays, expected: Arrays, tolerance: float) -> dict[str, float]:
    """The error of each output, if all are within the tolerance."""
    errors = {}
    for name, want in expected.items():
        have = got.get(name)
        if have is None:
            raise Mismatch(f"output '{name}' is missing")
        if (have.dtype, have.shape) != (want.dtype, want.shape):
            raise Mismatch(f"output '{name}' is {have.dtype} {list(have.shape)}, not {want.dtype} {list(want.shape)}")
        if want.dtype.kind == "f":
            finite = np.isfinite(want)
            # A model may well return -inf, for a masked logit. NaN equals nothing, so it never passes.
            if not np.isfinite(have[finite]).all() or (have[~finite] != want[~finite]).any():
                raise Mismatch(f"output '{name}' has NaN or infinite values")
            error = _relative_error(have[finite], want[finite])
        else:
            error = float(np.count_nonzero(have != want) / max(want.size, 1))
        if not error <= tolerance:
            raise Mismatch(f"output '{name}' is off by {error:.2g}, and the tolerance is {tolerance:.2g}")
        errors[name] = error
    return errors


def _relative_error(have: Array, want: Array) -> float:
    """The norm sees small errors everywhere; the peak sees one bad element among millions."""
    want = want.astype(np.float64)
    difference = np.abs(have - want)
    peak = np.abs(want).max(initial=0)
    if peak == 0:
        return float(difference.max(initial=0))
    return float(max(np.linalg.norm(difference) / np.linalg.norm(want), difference.max() / peak))
