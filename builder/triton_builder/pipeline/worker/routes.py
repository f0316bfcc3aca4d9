"""Tries one route of export after another, until an artifact passes the check."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.contract import corners, describe
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Artifact, Check
from triton_builder.formats.base import ExportFormat, Route
from triton_builder.formats.request import ExportRequest
from triton_builder.pipeline.keys import Keys
from triton_builder.pipeline.worker.artifacts import ArtifactSteps
from triton_builder.system.cache.store import ARTIFACT, Entry
from triton_builder.verification.artifact import WrongAnswer
from triton_builder.verification.survey import Survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    name: str
    route: Route
    request: ExportRequest

    @property
    def inputs(self) -> object:
        """The export's inputs that its cache key does not cover."""
        return [self.name, self.request.example.sizes, self.request.contract.tensors]


@dataclass(frozen=True)
class Passed:
    route: str
    entry: Entry[Artifact]
    checks: list[Check]
    unbatchable: str | None


class RouteSearch:
    def __init__(self, form: ExportFormat, survey: Survey, keys: Keys, steps: ArtifactSteps) -> None:
        self._format, self._survey, self._keys, self._steps = form, survey, keys, steps
        self.failures: dict[str, CheckError] = {}  # by route

    def first_that_passes(self, request: ExportRequest) -> Passed | None:
        for attempt in self._known_failures_last(self._attempts(request)):
            try:
                return self._try(attempt)
            except CheckError as error:
                log.debug("route %s: %s", attempt.name, error)
                if attempt.name != "trace" and self._wrong_answer():
                    error = CheckError(error.message, error.fix)  # frees the loaded artifact
                self.failures[attempt.name] = error
                if request.model.precision == "int8" and isinstance(error, WrongAnswer) and error.mismatch.is_numeric:
                    break  # every route quantizes the same way
        return None

    def _try(self, attempt: Attempt) -> Passed:
        form, request, name = self._format, attempt.request, self._survey.reference.name

        def export(folder: Path) -> Artifact:
            log.info("%s: exporting to %s (%s)", name, form.name, attempt.name)
            return attempt.route(request, folder)

        def compile_(exported: Entry[Artifact], folder: Path) -> Artifact:
            log.info("%s: compiling for %s", name, form.name)
            return form.compile(request, exported.folder / ARTIFACT, exported.record, folder)

        entry = self._steps.run("export", str(self._keys.export), attempt.inputs, export)
        if self._keys.compile:
            inputs = [entry.record.files, request.profiles]
            entry = self._steps.run("compile", self._keys.compile, inputs, functools.partial(compile_, entry))
        log.info("%s: checking (%s)", name, attempt.name)
        return Passed(
            attempt.name, entry, *self._survey.check(form.load(request, entry.record, entry.folder / ARTIFACT))
        )

    def _attempts(self, request: ExportRequest) -> Iterator[Attempt]:
        routes = self._format.routes(request)
        # Unlike a trace, the other routes keep a Python branch or refuse it.
        for name in sorted(routes, key=lambda name: bool(self._survey.blind_spots) and name == "trace"):
            yield Attempt(name, routes[name], request)
        # Code that skips a step at some sizes, or grows a table, is often right for all when traced at another.
        wrong, usual = self._wrong_answer(), request.example.sizes
        if wrong and wrong.case.sizes != usual and not request.from_onnx:
            name, tried = next(iter(routes)), [usual]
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
