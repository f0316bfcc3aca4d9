"""A model's error limit, and the criteria that take its place for some outputs."""

from collections.abc import Mapping

from triton_builder.core.cases import Arrays
from triton_builder.verification.compare import Mismatch, compare
from triton_builder.verification.criteria import Judge, excess


class Tolerance:
    """It tracks the range of limits that would have decided every comparison the same way."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.judges: Mapping[str, Judge] = {}
        self.scales: Mapping[str, float] = {}
        self.magnitudes: Mapping[str, float] = {}  # of every output, since special values may give near zeros
        self.same_verdicts = (0.0, 1.0)

    @property
    def counts_rows(self) -> bool:
        """Whether any criterion is a share of rows."""
        return any(judge.criteria.top_k for judge in self.judges.values())

    def compare(
        self, got: Arrays, expected: Arrays, *, at_most: float = 1, scaled: bool = True, special: bool = False
    ) -> dict[str, float]:
        """Returns each output's error. Raises Mismatch above the limit, or above `at_most` if that is lower."""
        low, high = self.same_verdicts
        judges = {name: judge for name, judge in self.judges.items() if at_most == 1 and name in expected}
        try:
            scales, floors = self.scales if scaled else None, self.magnitudes if special else None
            limits = {name: judge.error_limit for name, judge in judges.items()}
            errors = compare(got, expected, min(self.limit, at_most), scales, floors, limits=limits)
        except Mismatch as mismatch:
            if mismatch.error is not None and mismatch.error <= at_most:
                self.same_verdicts = low, min(high, mismatch.error)
            raise
        for measure in (one for name, judge in judges.items() for one in judge.of_case(got[name], expected[name])):
            if excess(measure) > 1:
                raise Mismatch(f"for output '{measure.output}', {measure}", errors[measure.output], excess(measure))
        self.same_verdicts = max(low, *errors.values()), high
        return errors
