"""Compares a reloaded artifact with eager PyTorch."""

from collections.abc import Callable, Sequence

from triton_builder.core.cases import Arrays, Case
from triton_builder.core.contract import describe
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Check, LeftOut
from triton_builder.core.runner import Runner
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.system.large_arrays import release_pages
from triton_builder.verification.compare import Mismatch
from triton_builder.verification.tolerance import Tolerance


class WrongAnswer(CheckError):
    """Raised when an artifact fails a case. It keeps the runners, to find the cause if no other route passes."""

    of_route = False  # the export is wrong in fp32 already

    def __init__(self, runners: Sequence[Runner], case: Case, mismatch: Mismatch) -> None:
        values = f", with {case.values}" if case.values else ""
        super().__init__(f"at {describe(case.sizes)}{values}: {mismatch}")
        self.runners = runners
        self.case = case
        self.mismatch = mismatch


class BeyondIslands(WrongAnswer):
    """Raised when the export is right in fp32, and no set of sub-modules in fp32 makes it right in its precision."""


def check_cases(runners: Sequence[Runner], cases: Sequence[Case], tolerance: Tolerance) -> list[Check]:
    checks = []
    for case in cases:
        try:
            checks += _check(runners, case.served(), tolerance)
        except Mismatch as mismatch:
            raise WrongAnswer(runners, case, mismatch) from mismatch
    return checks


def check_or_leave_out(
    runners: Sequence[Runner], cases: Sequence[Case], tolerance: Tolerance, is_excused: Callable[[WrongAnswer], bool]
) -> tuple[list[Check], list[LeftOut]]:
    checks, left_out = [], []
    for case in cases:
        try:
            checks += check_cases(runners, [case], tolerance)
        except WrongAnswer as wrong:
            if not is_excused(wrong):
                raise
            left_out.append(LeftOut(sizes=case.sizes, why=case.why, error=wrong.mismatch.error or 0))
    return checks, left_out


def infer(runners: Sequence[Runner], inputs: Arrays) -> Arrays:
    """Runs the inputs on the first runner that takes their shapes."""
    with reported_as(CheckError, "it fails to run"):
        return next(runner for runner in runners if runner.accepts(inputs)).infer(inputs)


def _check(runners: Sequence[Runner], case: Case, tolerance: Tolerance) -> list[Check]:
    checks = []
    for runner in [runner for runner in runners if runner.accepts(case.inputs)]:
        try:
            with reported_as(CheckError, "it fails to run"):
                outputs = runner.infer(case.inputs)
        except CheckError as error:
            raise Mismatch(error.message) from error
        release_pages()
        errors = tolerance.compare(outputs, case.outputs, special=case.is_special)
        checks.append(Check(sizes=case.sizes, why=case.why, errors=errors, profile=runner.profile))
    if not checks:
        raise Mismatch("no profile covers these shapes")
    return checks
