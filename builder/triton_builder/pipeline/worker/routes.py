"""Tries one route after another, until an artifact passes the check."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from triton_builder.core.cases import Case
from triton_builder.core.contract import Sizes, corners, describe
from triton_builder.core.errors import CheckError
from triton_builder.formats import routes_for
from triton_builder.formats.base import Artifact, Job, Route
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.verification.artifact import WrongAnswer

log = logging.getLogger(__name__)


class NoRouteHolds(Exception):
    def __init__(self, failures: dict[str, CheckError]) -> None:
        self.failures = failures


def first_route_that_holds(job: Job, example_at: Callable[[Sizes], Case], *, trace_last: bool) -> tuple[str, Artifact]:
    failures: dict[str, CheckError] = {}
    for name, route, attempt in _attempts(job, example_at, failures, trace_last=trace_last):
        log.info("%s: exporting to %s (%s) and checking", job.name, job.model.format, name)
        try:
            with reported_as(CheckError, f"the {job.model.precision} export failed", _fix(job)):
                return name, route(attempt)
        except CheckError as error:
            log.debug("route %s: %s", name, error)
            if name != "trace" and any(isinstance(earlier, WrongAnswer) for earlier in failures.values()):
                error = CheckError(error.message, error.fix)  # lets go of the loaded artifact
            failures[name] = error
            if job.model.precision == "int8" and isinstance(error, WrongAnswer) and error.mismatch.is_numeric:
                break  # every route rounds alike
            # Moved, not deleted: a runner may still read it.
            job.folder.rename(Path(tempfile.mkdtemp(dir=job.scratch), "failed"))
            job.folder.mkdir()
    raise NoRouteHolds(failures)


def _attempts(
    job: Job, example_at: Callable[[Sizes], Case], failures: dict[str, CheckError], *, trace_last: bool
) -> Iterator[tuple[str, Route, Job]]:
    routes = routes_for(job)
    # Unlike a trace, the other routes keep a Python branch or refuse it.
    for name in sorted(routes, key=lambda name: trace_last and name == "trace"):
        yield name, routes[name], job
    # Code that skips a step at some sizes, or grows a table, is often right for all when traced at another.
    wrong = next((error for error in failures.values() if isinstance(error, WrongAnswer)), None)
    if wrong and wrong.case.sizes != job.example.sizes and not job.from_onnx:
        name, tried = next(iter(routes)), [job.example.sizes]
        cases = [wrong.case.sizes, corners(job.contract.dims)[2]]
        for sizes in cases:
            # Dims at 1 stay as they were: an example of that size would bake in a short cut of its own.
            sizes = job.example.sizes | {dim: size for dim, size in sizes.items() if size > 1}
            if sizes not in tried:
                tried.append(sizes)
                example = example_at(sizes)
                yield f"{name} at {describe(example.sizes)}", routes[name], dataclasses.replace(job, example=example)


def _fix(job: Job) -> str:
    changes = ["precision: fp32"] * (job.model.precision != "fp32")
    changes += ["format: torchscript"] * (job.model.format != "torchscript" and not job.from_onnx)
    return "--verbose shows the traceback." + (f" Or try {' or '.join(changes)}." if changes else "")
