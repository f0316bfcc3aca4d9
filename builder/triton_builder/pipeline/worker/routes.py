"""Tries one route of export after another, until an artifact passes the check."""

import dataclasses
import logging
from collections.abc import Iterator

from triton_builder.core.cases import OTHER_VALUES
from triton_builder.core.contract import corners, describe
from triton_builder.core.errors import CheckError
from triton_builder.formats.request import ExportRequest
from triton_builder.pipeline.worker.attempts import Attempt, Attempts, Passed, WrongOnCpu
from triton_builder.pipeline.worker.hints import Hint
from triton_builder.pipeline.worker.precision.search import run_lowered
from triton_builder.verification.cases.stretching import with_values_of
from triton_builder.verification.checking import WrongAnswer
from triton_builder.verification.explanations.explain import Unproven, is_too_coarse

log = logging.getLogger(__name__)

MOST_GUARDED_EXPORTS = 3
GUARD_ERROR = "this input takes another path at {} than the one that was exported"


class RouteSearch:
    def __init__(self, attempts: Attempts, hint: Hint) -> None:
        self._attempts = attempts
        self._survey = attempts.survey
        self._hint = hint
        self.failures: dict[str, CheckError] = {}  # by route

    def first_that_passes(self, request: ExportRequest) -> Passed | None:
        """Returns the first artifact that passes and froze nothing in doubt, or else the first that can guard it."""
        guardable = None
        for attempt in self._known_failures_last(self._candidates(request)):
            try:
                passed = self._try(attempt)
                if not passed.doubts:
                    return passed
                if attempt.route.can_guard and all(finding.guardable for finding in passed.doubts):
                    guardable = guardable or attempt
                self.failures[attempt.name] = Unproven(passed.doubts)
            except CheckError as error:
                log.debug("route %s: %s", attempt.name, error)
                if is_too_coarse(self._survey, error):  # which no other route mends
                    self.failures[attempt.name] = error
                    break
                self.failures[attempt.name] = self._to_keep(attempt, error)
        return self._guarded(guardable) if guardable else None

    def _to_keep(self, attempt: Attempt, error: CheckError) -> CheckError:
        """A wrong answer holds its loaded artifact. Only the first and the plain trace's may be needed to explain."""
        if attempt.name == "trace" or isinstance(error, WrongOnCpu) or not self._wrong_answer():
            return error
        return CheckError(error.message, error.fix, code=error.code)

    def _guarded(self, attempt: Attempt) -> Passed | None:
        """Exports again, with a run-time check of each frozen value in doubt."""
        frozen, example = self._survey.frozen, attempt.request.example
        for _ in range(MOST_GUARDED_EXPORTS):
            doubts = [finding for finding in frozen.settle(example, attempt.route.freezes) if finding.verdict is None]
            if not all(finding.guardable for finding in doubts):
                break
            guards = {key: GUARD_ERROR.format(one.site.lines[0]) for one in doubts for key in one.guardable}
            try:
                passed = self._try(attempt.with_request(dataclasses.replace(attempt.request, guards=guards)))
            except WrongAnswer as wrong:
                frozen.add(wrong.case)  # it passed without the guard that it set off, so it shows another outcome
            except CheckError as error:
                log.debug("route %s with guards: %s", attempt.name, error)
                break
            else:
                return dataclasses.replace(passed, unbatchable=passed.unbatchable or _why_guards_forbid_batches(passed))
        return None

    def _try(self, attempt: Attempt) -> Passed:
        return run_lowered(self._attempts, attempt, self._hint)

    def _candidates(self, request: ExportRequest) -> Iterator[Attempt]:
        """Yields each route, and then the first one again with examples that the failures so far suggest."""
        routes = self._attempts.format.routes(request)
        may_branch = self._survey.frozen.may_hide_a_branch()

        def order(name: str) -> tuple[bool, bool]:
            # Unlike a trace, the other routes keep a Python branch or refuse it.
            return may_branch and "data" in routes[name].freezes, name != self._hint.route

        for name in sorted(routes, key=order):
            yield Attempt(name, routes[name], request)
        if wrong := self._wrong_answer():
            name, route = next(iter(routes.items()))
            if may_branch:
                yield from self._on_other_values(Attempt(name, route, request), wrong)
            if not request.from_onnx:
                yield from self._at_other_sizes(Attempt(name, route, request), wrong)

    def _on_other_values(self, first: Attempt, wrong: WrongAnswer) -> Iterator[Attempt]:
        """Code that skips a step for ordinary inputs is often right for all when it is traced on the others."""
        if not (wrong.case.is_special or wrong.case.why == OTHER_VALUES):
            return
        if example := with_values_of(self._survey.reference, wrong.case, first.request.example):
            request = dataclasses.replace(first.request, example=example)
            yield Attempt(f"{first.name} on other values", first.route, request)

    def _at_other_sizes(self, first: Attempt, wrong: WrongAnswer) -> Iterator[Attempt]:
        """Code that grows a table is often right for all sizes when it is traced on large ones."""
        usual = first.request.example.sizes
        if wrong.case.sizes == usual:
            return
        tried = [usual]
        largest = corners(first.request.contract.dims)[2]
        for wanted in (wrong.case.sizes, largest):
            # Keep the usual size where a dim is 1: tracing at size 1 would bake in a special case.
            sizes = usual | {dim: size for dim, size in wanted.items() if size > 1}
            if sizes not in tried:
                tried.append(sizes)
                request = dataclasses.replace(first.request, example=self._survey.reference.example_at(sizes))
                yield Attempt(f"{first.name} at {describe(request.example.sizes)}", first.route, request)

    def _known_failures_last(self, attempts: Iterator[Attempt]) -> Iterator[Attempt]:
        """An export that failed in an earlier build is run again only if no other route holds."""
        later = []
        for attempt in attempts:
            if self._attempts.has_failed_before(attempt):
                later.append(attempt)
            else:
                yield attempt
        yield from later

    def _wrong_answer(self) -> WrongAnswer | None:
        return next((error for error in self.failures.values() if isinstance(error, WrongAnswer)), None)


def _why_guards_forbid_batches(passed: Passed) -> str | None:
    for finding in passed.doubts:
        if finding.kind == "data":
            return f"a request that fails the guard at {finding.site.line} would fail those merged with it"
    return None
