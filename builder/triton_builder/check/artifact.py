"""Compares a reloaded artifact with eager PyTorch, and finds the dim behind a mismatch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from triton_builder.cases import Arrays, Case
from triton_builder.check.compare import Mismatch, compare
from triton_builder.contract import Precision, Sizes, describe
from triton_builder.eager.user_code import reported_as
from triton_builder.errors import CheckError
from triton_builder.record import Check


class Runner:
    """An artifact, loaded from its final files. A TensorRT plan has one runner per profile."""

    profile: int | None = None

    def accepts(self, inputs: Arrays) -> bool:
        return True

    def infer(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError


@dataclass(frozen=True)
class Checker:
    cases: Sequence[Case]
    make_case: Callable[[Sizes], Case]
    exported_at: Sizes
    precision: Precision
    tolerance: float

    def __call__(self, runners: Sequence[Runner]) -> list[Check]:
        checks = []
        for case in self.cases:
            try:
                checks += self._check(runners, case)
            except Mismatch as mismatch:
                raise self._explain(runners, case.sizes, mismatch) from mismatch
        return checks

    def _check(self, runners: Sequence[Runner], case: Case) -> list[Check]:
        case, checks = case.served(), []
        for runner in [runner for runner in runners if runner.accepts(case.inputs)]:
            try:
                with reported_as(CheckError, "it fails to run"):
                    outputs = runner.infer(case.inputs)
            except CheckError as error:
                raise Mismatch(error.message) from error
            errors = compare(outputs, case.outputs, self.tolerance)
            checks.append(Check(sizes=case.sizes, errors=errors, profile=runner.profile))
        if not checks:
            raise Mismatch("no profile covers these shapes")
        return checks

    def _holds_at(self, runners: Sequence[Runner], sizes: Sizes) -> bool:
        try:
            self._check(runners, self.make_case(sizes))
        except Mismatch:
            return False
        return True

    def _explain(self, runners: Sequence[Runner], sizes: Sizes, mismatch: Mismatch) -> CheckError:
        message = f"the {self.precision} export differs from PyTorch at {describe(sizes)}: {mismatch}"
        fixes = []
        if self._holds_at(runners, self.exported_at):
            moved = [dim for dim, size in sizes.items() if size != self.exported_at[dim]]
            alone = [dim for dim in moved if not self._holds_at(runners, self.exported_at | {dim: sizes[dim]})]
            dims = " and ".join(f"'{dim}'" for dim in alone or moved)
            message += f"\nIt is right at {describe(self.exported_at)}, where it was exported. The dim at fault: {dims}"
            fixes.append("Look for code that branches on that size, or uses it as a Python number, or narrow the dim.")
        else:
            fixes.append("Look for code that turns tensor values into Python values, or that draws random numbers.")
        if self.precision != "fp32":
            fixes.append(f"{self.precision} may be too narrow for this model: try precision: fp32.")
        return CheckError(message, " ".join(fixes))
