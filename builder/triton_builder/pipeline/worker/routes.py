"""Tries one route of export after another, until an artifact passes the check."""

import dataclasses
import logging
from collections.abc import Iterator

from triton_builder.core.contract import corners, describe
from triton_builder.core.errors import CheckError
from triton_builder.formats.request import ExportRequest
from triton_builder.pipeline.worker.attempts import Attempt, Attempts, Passed
from triton_builder.pipeline.worker.hints import Hint
from triton_builder.pipeline.worker.lowering import run_lowered
from triton_builder.verification.artifact import WrongAnswer
from triton_builder.verification.coverage import with_values_of
from triton_builder.verification.explain import Unproven, is_too_coarse

log = logging.getLogger(__name__)

MOST_GUARDED_EXPORTS = 3
GUARD_ERROR = "this input takes another path at {} than the one that was exported"


class RouteSearch:
    def __init__(self, attempts: Attempts, hint: Hint) -> None:
        self._maker, self._survey, self._hint = attempts, attempts.survey, hint
        self.failures: dict[str, CheckError] = {}  # by route

    def first_that_passes(self, request: ExportRequest) -> Passed | None:
        """Returns the first artifact that passes and froze nothing in doubt, or else the first that can guard it."""
        guardable = None
        for attempt in self._known_failures_last(self._attempts(request)):
            try:
                if not (passed := self._try(attempt)).open:
                    return passed
                if attempt.route.can_guard and all(finding.guardable for finding in passed.open):
                    guardable = guardable or attempt
                self.failures[attempt.name] = Unproven(passed.open)
            except CheckError as error:
                log.debug("route %s: %s", attempt.name, error)
                is_last = is_too_coarse(self._survey, error)
                if attempt.name != "trace" and not is_last and self._wrong_answer():
                    error = CheckError(error.message, error.fix)  # frees the loaded artifact
                self.failures[attempt.name] = error
                if is_last:
                    break
        return self._guarded(guardable) if guardable else None

    def _guarded(self, attempt: Attempt) -> Passed | None:
        """Exports again, with a run-time check of each frozen value in doubt."""
        frozen, example = self._survey.frozen, attempt.request.example
        for _ in range(MOST_GUARDED_EXPORTS):
            doubts = [finding for finding in frozen.settle(example, attempt.route.freezes) if finding.verdict is None]
            if not all(finding.guardable for finding in doubts):
                break
            guards = {key: GUARD_ERROR.format(one.site.lines[0]) for one in doubts for key in one.guardable}
            try:
                passed = self._try(
                    dataclasses.replace(attempt, request=dataclasses.replace(attempt.request, guards=guards))
                )
            except WrongAnswer as wrong:
                frozen.add(wrong.case)  # it passed without the guard that it set off, so it shows another outcome
            except CheckError as error:
                log.debug("route %s with guards: %s", attempt.name, error)
                break
            else:
                lines = [finding.site.line for finding in passed.open if finding.kind == "data"]
                shared = lines and f"a request that fails the guard at {lines[0]} would fail those merged with it"
                checked = dataclasses.replace(passed.checked, unbatchable=passed.checked.unbatchable or shared or None)
                return dataclasses.replace(passed, checked=checked)
        return None

    def _try(self, attempt: Attempt) -> Passed:
        return run_lowered(self._maker, attempt, self._hint)

    def _attempts(self, request: ExportRequest) -> Iterator[Attempt]:
        routes = self._maker.format.routes(request)
        # Unlike a trace, the other routes keep a Python branch or refuse it.
        in_doubt = self._survey.frozen.may_hide_a_branch()
        for name in sorted(
            routes, key=lambda name: (in_doubt and "data" in routes[name].freezes, name != self._hint.route)
        ):
            yield Attempt(name, routes[name], request)
        # Code that skips a step for some inputs, or grows a table, is often right for all when traced on others.
        wrong, usual = self._wrong_answer(), request.example.sizes
        name, tried = next(iter(routes)), [usual]
        if wrong and in_doubt and (example := with_values_of(self._survey.reference, wrong.case, request.example)):
            yield Attempt(f"{name} on other values", routes[name], dataclasses.replace(request, example=example))
        if wrong and wrong.case.sizes != usual and not request.from_onnx:
            for sizes in (wrong.case.sizes, corners(request.contract.dims)[2]):
                # Keep the usual size where a dim is 1: tracing at size 1 would bake in a special case.
                sizes = usual | {dim: size for dim, size in sizes.items() if size > 1}
                if sizes not in tried:
                    tried.append(sizes)
                    other = dataclasses.replace(request, example=self._survey.reference.example_at(sizes))
                    yield Attempt(f"{name} at {describe(other.example.sizes)}", routes[name], other)

    def _known_failures_last(self, attempts: Iterator[Attempt]) -> Iterator[Attempt]:
        """An export that failed in an earlier build is run again only if no other route holds."""
        later = []
        for attempt in attempts:
            if self._maker.has_failed_before(attempt):
                later.append(attempt)
            else:
                yield attempt
        yield from later

    def _wrong_answer(self) -> WrongAnswer | None:
        return next((error for error in self.failures.values() if isinstance(error, WrongAnswer)), None)
