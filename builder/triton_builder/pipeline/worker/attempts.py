"""Makes one artifact and checks it: export, calibration, compilation."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.cases import Arrays, Case
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Artifact
from triton_builder.core.runner import Runner
from triton_builder.formats import EXPORT_FORMATS
from triton_builder.formats.base import ExportFormat, Quantize, Route
from triton_builder.formats.request import ExportRequest
from triton_builder.pipeline.keys import Keys
from triton_builder.pipeline.worker.artifacts import ArtifactSteps
from triton_builder.spec.schema import Instances
from triton_builder.system.cache.store import ARTIFACT, Entry
from triton_builder.system.digests import digest_of
from triton_builder.verification.behaviour.sampling import require_fresh_noise
from triton_builder.verification.cases.suites import Suite
from triton_builder.verification.checking import WrongAnswer, check
from triton_builder.verification.survey import Survey
from triton_builder.verification.traces.frozen import Finding
from triton_builder.verification.verdict import Verdict

log = logging.getLogger(__name__)


class WrongOnCpu(CheckError):
    """The artifact has passed on the GPU, and a server with none would give a wrong answer."""


@dataclass(frozen=True)
class Attempt:
    name: str
    route: Route
    request: ExportRequest

    def with_request(self, request: ExportRequest) -> "Attempt":
        return dataclasses.replace(self, request=request)

    @property
    def in_fp32(self) -> "Attempt":
        request = self.request.with_settings(precision="fp32", keep_fp32=[])
        return self.with_request(dataclasses.replace(request, wide_results=False, half_remainder=False))

    @property
    def inputs(self) -> object:
        """The export's inputs that its cache key does not cover."""
        request, example = self.request, self.request.example
        guards = [[message, [call[1:] for call in place], visit] for (place, visit), message in request.guards.items()]
        precision = [request.model.precision, request.model.kept, request.wide_results, request.half_remainder]
        return [self.name, example.sizes, example.why, request.contract.tensors, guards, precision]


@dataclass(frozen=True)
class Passed:
    attempt: Attempt
    entry: Entry[Artifact]
    runners: Sequence[Runner]
    verdict: Verdict
    unbatchable: str | None  # why Triton must not batch the artifact
    frozen: Sequence[Finding]

    @property
    def doubts(self) -> list[Finding]:
        """The frozen values that may be wrong for inputs which no case had."""
        return [finding for finding in self.frozen if finding.verdict is None]


class Attempts:
    """Runs the attempts for one model. They share its fp32 exports, its calibration, and the cases that have failed."""

    def __init__(
        self, form: ExportFormat, survey: Survey, keys: Keys, steps: ArtifactSteps, calibration: Sequence[Arrays]
    ) -> None:
        self.format = form
        self.survey = survey
        self._keys = keys
        self._steps = steps
        self._calibration = calibration
        self._name = survey.reference.name
        self._in_fp32: dict[str, Entry[Artifact]] = {}  # by a digest of the attempt's inputs
        self._quantizers: dict[Path, Quantize] = {}
        self._hard_cases: list[Case] = []

    def has_failed_before(self, attempt: Attempt) -> bool:
        exported = attempt.in_fp32 if attempt.request.model.is_calibrated else attempt
        earlier = self._steps.cached(str(self._keys.export), exported.inputs)
        return bool(earlier and earlier.record.failure)

    def run(self, attempt: Attempt) -> Passed:
        """Raises CheckError if the artifact cannot be made, or fails a check."""
        form, request, survey = self.format, attempt.request, self.survey
        exported = self._calibrated(attempt) if request.model.is_calibrated else self._exported(attempt)
        entry = self._compiled(request, exported) if self._keys.compile else exported
        log.info("%s: checking (%s)", self._name, attempt.name)
        runners = served = form.load(request, entry.record, entry.folder / ARTIFACT)
        if survey.reference.samples:
            runners = form.load_with_fixed_noise(request, exported.record, exported.folder / ARTIFACT)
        verdict = self._check(runners)
        self._require_misses_right_in_fp32(attempt, verdict)
        if form.may_differ_on_cpu(request.model) and not any(runner.keeps_to_cpu for runner in runners):
            self._require_right_on_cpu(request, exported)
        for runner in served:
            runner.require_servable()
        if "data" in attempt.route.freezes:
            survey.frozen.require_seen()
        frozen = survey.frozen.settle(request.example, attempt.route.freezes)
        passed = Passed(attempt, entry, runners, verdict, survey.why_unbatchable(runners, verdict), frozen)
        froze_noise = any(finding.kind == "noise" for finding in passed.doubts)  # which is refused with its line
        if survey.random_outputs and not froze_noise:
            require_fresh_noise(served, survey.example, survey.random_outputs, survey.standard)
        return passed

    def require_right_in_fp32(self, attempt: Attempt, case: Case) -> None:
        """Raises WrongAnswer if the route is at fault for this case, and not the precision."""
        if attempt.request.model.is_calibrated:
            return  # its fp32 export has been checked in full
        self._check_in_fp32(attempt, [case])

    def _require_misses_right_in_fp32(self, attempt: Attempt, verdict: Verdict) -> None:
        """A decoder in 8 bits may miss a case whose cache is noise, but only for its rounding."""
        missed = verdict.missed_on_noise
        if cases := [case for case in (*self.survey.cases, *self.survey.special) if (case.sizes, case.why) in missed]:
            log.info("%s: checking %d cases in fp32 (%s)", self._name, len(cases), attempt.name)
            self._check_in_fp32(attempt, cases)

    def _check_in_fp32(self, attempt: Attempt, cases: Sequence[Case]) -> None:
        with _blaming_the_route():
            check(self._fp32_runners(attempt), [Suite(cases)], self.survey.in_fp32.standard)

    def _check(self, runners: Sequence[Runner]) -> Verdict:
        """Starts with the cases that earlier attempts failed, since this one most likely fails there if at all."""
        check(runners, [Suite(self._hard_cases)], self.survey.standard)
        try:
            return self.survey.check(runners)
        except WrongAnswer as wrong:
            # A hard case has to meet the tolerance, and on some suites a model must only run.
            if wrong.result.is_numeric or not any(suite.excuse for suite in self.survey.suites):
                self._hard_cases.insert(0, wrong.case)
            raise

    def _require_right_on_cpu(self, request: ExportRequest, exported: Entry[Artifact]) -> None:
        """Runs the special values, which are not among the cases that validate it on such a server."""
        on_cpu = request.with_settings(instances=Instances(kind="cpu"))
        try:
            runners = self._runners_to_compare(self.format, on_cpu, exported)
            check(runners, [Suite(self.survey.special)], self.survey.standard)
        except CheckError as error:
            raise WrongOnCpu(
                f"the export is right on the GPU, but not on a CPU: {error.message}",
                "Set instances.kind: gpu, so that a server with no GPU refuses it.",
            ) from error

    def _compiled(self, request: ExportRequest, exported: Entry[Artifact]) -> Entry[Artifact]:
        def compile_(folder: Path) -> Artifact:
            log.info("%s: compiling for %s", self._name, self.format.name)
            return self.format.compile(request, exported.folder / ARTIFACT, exported.record, folder)

        return self._steps.run("compile", str(self._keys.compile), [exported.record.files, request.profiles], compile_)

    def _exported(self, attempt: Attempt) -> Entry[Artifact]:
        def export(folder: Path) -> Artifact:
            log.info("%s: exporting to %s (%s)", self._name, self.format.name, attempt.name)
            return attempt.route.export(attempt.request, folder)

        return self._steps.run("export", str(self._keys.export), attempt.inputs, export)

    def _fp32_export(self, attempt: Attempt) -> Entry[Artifact]:
        if (key := digest_of(attempt.in_fp32.inputs)) not in self._in_fp32:
            self._in_fp32[key] = self._exported(attempt.in_fp32)
        return self._in_fp32[key]

    def _fp32_runners(self, attempt: Attempt) -> Sequence[Runner]:
        """A plan's graph is run as it is, since compiling it would tell nothing more about the route."""
        form = EXPORT_FORMATS["onnx"] if self.format.builds_plans else self.format
        return self._runners_to_compare(form, attempt.in_fp32.request, self._fp32_export(attempt))

    def _runners_to_compare(
        self, form: ExportFormat, request: ExportRequest, exported: Entry[Artifact]
    ) -> Sequence[Runner]:
        """Loads an export, with the reference's noise if the model samples."""
        load = form.load_with_fixed_noise if self.survey.reference.samples else form.load
        return load(request, exported.record, exported.folder / ARTIFACT)

    def _calibrated(self, attempt: Attempt) -> Entry[Artifact]:
        """The fp32 export must pass every case first, since generated values may be unlike the calibration's."""
        source = self._fp32_export(attempt)
        if source.folder not in self._quantizers:
            log.info("%s: checking in fp32 (%s)", self._name, attempt.name)
            with _blaming_the_route():
                self.survey.in_fp32.check(self._fp32_runners(attempt))
            log.info("%s: calibrating", self._name)
            self._quantizers[source.folder] = self.format.quantizer(
                attempt.request, source.folder / ARTIFACT, self._calibration
            )

        def quantize(folder: Path) -> Artifact:
            self._quantizers[source.folder](attempt.request, folder)
            return source.record

        return self._steps.run("export", str(self._keys.export), [attempt.inputs, self._keys.check], quantize)


@contextmanager
def _blaming_the_route() -> Iterator[None]:
    try:
        yield
    except WrongAnswer as wrong:
        wrong.of_route = True
        raise
