"""Checks that a model gives the same answer twice, since one that does not cannot be verified."""

from triton_builder.core.cases import Arrays, Case
from triton_builder.core.contract import describe
from triton_builder.core.errors import CheckError
from triton_builder.verification.judging import Mismatch, Standard, compare

REPEAT_TOLERANCE = 1e-5  # a GPU's atomic additions come in any order


def require_repeat(case: Case, again: Arrays) -> None:
    try:
        compare(again, case.outputs, Standard(REPEAT_TOLERANCE))
    except Mismatch as mismatch:
        difference = str(mismatch).partition(", and the tolerance")[0]  # which is not the user's
        raise CheckError(
            f"the model does not repeat itself: on a second run at {describe(case.sizes)}, {difference}",
            "It has dropout on even in eval mode, keeps state, or draws noise from elsewhere than torch's default "
            "generator. Turn the dropout off, or make the state or the noise an input.",
        ) from None
