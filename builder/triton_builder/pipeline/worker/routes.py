"""Tries one route of export after another, until an artifact passes the check."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.contract import corners, describe
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Artifact, Check, LeftOut
from triton_builder.formats.base import ExportFormat, Route
from triton_builder.formats.request import ExportRequest
from triton_builder.pipeline.keys import Keys
from triton_builder.pipeline.worker.artifacts import ArtifactSteps
from triton_builder.system.cache.store import ARTIFACT, Entry
from triton_builder.verification.artifact import WrongAnswer
from triton_builder.verification.coverage import with_values_of
from triton_builder.verification.explain import Unproven
from triton_builder.verification.frozen import Finding
from triton_builder.verification.sampling import require_fresh_noise
from triton_builder.verification.survey import Survey

log = logging.getLogger(__name__)

MOST_GUARDED_EXPORTS = 3
GUARD_ERROR = "this input takes another path at {} than the one that was exported"


@dataclass(frozen=True)
class Attempt:
    name: str
    route: Route
    request: ExportRequest

    @property
    def guarded(self) -> list[object]:
        return [
            [message, [call[1:] for call in place], visit] for (place, visit), message in self.request.guards.items()
        ]

    @property
    def inputs(self) -> object:
        """The export's inputs that its cache key does not cover."""
        example = self.request.example
        return [self.name, example.sizes, example.why, self.request.contract.tensors, self.guarded]


@dataclass(frozen=True)
class Passed:
    route: str
    entry: Entry[Artifact]
    checks: list[Check]
    left_out: list[LeftOut]
    unbatchable: str | None
    frozen: Sequence[Finding] = ()

    @property
    def open(self) -> list[Finding]:
        return [finding for finding in self.frozen if finding.verdict is None]


class RouteSearch:
    def __init__(self, form: ExportFormat, survey: Survey, keys: Keys, steps: ArtifactSteps) -> None:
        self._format, self._survey, self._keys, self._steps = form, survey, keys, steps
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
                if attempt.name != "trace" and self._wrong_answer():
                    error = CheckError(error.message, error.fix)  # frees the loaded artifact
                self.failures[attempt.name] = error
                if request.model.precision == "int8" and isinstance(error, WrongAnswer) and error.mismatch.is_numeric:
                    break  # every route quantizes the same way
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
                return dataclasses.replace(passed, unbatchable=passed.unbatchable or shared or None)
        return None

    def _try(self, attempt: Attempt) -> Passed:
        form, request, name = self._format, attempt.request, self._survey.reference.name

        def export(folder: Path) -> Artifact:
            log.info("%s: exporting to %s (%s)", name, form.name, attempt.name)
            return attempt.route.export(request, folder)

        def compile_(exported: Entry[Artifact], folder: Path) -> Artifact:
            log.info("%s: compiling for %s", name, form.name)
            return form.compile(request, exported.folder / ARTIFACT, exported.record, folder)

        entry = exported = self._steps.run("export", str(self._keys.export), attempt.inputs, export)
        if self._keys.compile:
            inputs = [entry.record.files, request.profiles]
            entry = self._steps.run("compile", self._keys.compile, inputs, functools.partial(compile_, entry))
        log.info("%s: checking (%s)", name, attempt.name)
        runners = served = form.load(request, entry.record, entry.folder / ARTIFACT)
        if self._survey.reference.samples:
            runners = form.load_with_fixed_noise(request, exported.record, exported.folder / ARTIFACT)
        checked = self._survey.check(runners)
        for runner in served:
            runner.require_servable()
        frozen = self._survey.frozen.settle(request.example, attempt.route.freezes)
        passed = Passed(attempt.name, entry, checked.checks, checked.left_out, checked.unbatchable, frozen)
        random = self._survey.random_outputs
        if random and not any(finding.kind == "noise" for finding in passed.open):  # which is refused with its line
            require_fresh_noise(served, self._survey.example, random, self._survey.tolerance)
        return passed

    def _attempts(self, request: ExportRequest) -> Iterator[Attempt]:
        routes = self._format.routes(request)
        # Unlike a trace, the other routes keep a Python branch or refuse it.
        in_doubt = self._survey.frozen.may_hide_a_branch()
        for name in sorted(routes, key=lambda name: in_doubt and "data" in routes[name].freezes):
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
            earlier = self._steps.cached(str(self._keys.export), attempt.inputs)
            if earlier and earlier.record.failure:
                later.append(attempt)
            else:
                yield attempt
        yield from later

    def _wrong_answer(self) -> WrongAnswer | None:
        return next((error for error in self.failures.values() if isinstance(error, WrongAnswer)), None)
