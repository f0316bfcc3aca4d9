"""Exports and checks each of a worker's models, and stores it in the cache."""

import dataclasses
import hashlib
import logging
import platform
import tempfile
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from triton_builder import __version__
from triton_builder.core.cases import Arrays, Case, largest_request, within_limit
from triton_builder.core.contract import Sizes, corners
from triton_builder.core.errors import BuilderError, CheckError, InputError, MachineError, at, needs_extra
from triton_builder.core.evidence import Artifact, Evidence
from triton_builder.core.gpu import Gpu
from triton_builder.core.runner import Runner
from triton_builder.formats import export_format, require_takes_onnx
from triton_builder.formats.base import ExportFormat
from triton_builder.formats.python.check import check_python_model
from triton_builder.formats.request import ExportRequest, Target
from triton_builder.pipeline.tasks import Outcome
from triton_builder.pipeline.worker.artifacts import ArtifactSteps
from triton_builder.pipeline.worker.attempts import Attempts, Passed, WrongOnCpu
from triton_builder.pipeline.worker.hints import Hint, hint_file, read_hint, write_hint
from triton_builder.pipeline.worker.job import WorkerJob
from triton_builder.pipeline.worker.precision.calibration_data import with_calibration
from triton_builder.pipeline.worker.precision.evidence import cases_to_record, leeway_of, lowering, precision_details
from triton_builder.pipeline.worker.precision.search import kept_modules
from triton_builder.pipeline.worker.provenance import notes_on, weights_of
from triton_builder.pipeline.worker.routes import RouteSearch
from triton_builder.pipeline.worker.task_cases import task_cases
from triton_builder.serving.front import check as front
from triton_builder.sources.eager.device import plain_masked_attention
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.ensemble import ensemble_case, wire
from triton_builder.sources.labels import labels_of, require_fitting, write_labels
from triton_builder.sources.reference import ModelReference, Reference
from triton_builder.spec.schema import Model
from triton_builder.system.cache.facts import MachineState
from triton_builder.system.cache.store import ARTIFACT, CASES, INITIAL_STATE, WARMUP, Cache
from triton_builder.system.cache.watcher import Watcher
from triton_builder.system.case_files import read_cases, write_cases
from triton_builder.system.files import files_under, link_files
from triton_builder.system.hardware import find_gpu
from triton_builder.system.large_arrays import spilling_into
from triton_builder.verification.behaviour.discovery import discover_contract
from triton_builder.verification.behaviour.sampling import random_outputs
from triton_builder.verification.cases.coverage import usual_runs
from triton_builder.verification.checking import NoFp32SetFound, WrongAnswer
from triton_builder.verification.explanations.explain import Unproven, explain, locate_operator
from triton_builder.verification.explanations.failures import INPUT, Failure, read_failure, save_failure
from triton_builder.verification.measures.whole import usual_scales
from triton_builder.verification.profiles import profile_shapes, usual_case
from triton_builder.verification.survey import Survey, survey_model

log = logging.getLogger(__name__)

CHECKED_ON_CPU = "ONNX Runtime could not use the GPU here, so it was checked on the CPU. Build with --in-container."
# The failure that came closest to passing is the one to report.
_RANKS = {WrongOnCpu: 0, Unproven: 0, NoFp32SetFound: 0, WrongAnswer: 1}


class ModelBuilder:
    def __init__(self, job: WorkerJob, watcher: Watcher) -> None:
        self._job, self._project, self._watcher, self._cache = job, job.project, watcher, Cache(job.cache)
        gpu = job.gpu and find_gpu()  # the actual GPU: the job may name only its type
        if job.gpu and not torch.cuda.is_available():
            raise MachineError(
                f"the target is the GPU, but torch {torch.__version__} cannot use it",
                "Install a CUDA build of torch that suits the driver, or build with --target cpu.",
            )
        self._target = Target(job.project.release, gpu, job.project.gpu_type, job.scratch, job.cache / "timings")
        self._reference = Reference(job.project, job.sources, self._target.device, self._load_code)

    def build(self, name: str) -> Outcome:
        reference = ModelReference(self._project, self._reference, name)
        folder = Path(tempfile.mkdtemp(dir=self._job.scratch), "entry")
        (folder / ARTIFACT).mkdir(parents=True)
        steps = ArtifactSteps(
            self._cache.artifacts, self._state() if self._job.policy.reuse else None, self._job.scratch
        )
        try:
            with at(name), torch.no_grad(), spilling_into(self._job.scratch):
                if form := export_format(self._project, name):
                    evidence = self._exported(form, reference, steps, folder)
                elif name in self._project.spec.tasks:
                    evidence = self._task(name, folder)
                elif self._project.steps(name):
                    evidence = self._ensemble(reference, folder)
                else:
                    evidence = self._own_code(reference, folder)
                if name in self._project.spec.models:
                    self._record_labels(reference, evidence, folder)
        except BuilderError:
            self._store_artifacts(steps)  # another tolerance or profile may pass without a new export
            raise
        entry = self._cache.models.store(self._job.keys[name].check, folder, evidence, self._store_artifacts(steps))
        self._cache.digests.save()
        return Outcome(name, entry, (*steps.ran, "check"))

    def _store_artifacts(self, steps: ArtifactSteps) -> Mapping[str, str | None]:
        """Stores the new artifacts, and returns the dependencies that were recorded with them."""
        facts = steps.inherited_facts | dict(self._watcher.facts(self._state()))
        steps.store(facts)
        return facts

    def _state(self) -> MachineState:
        return MachineState(self._project.folder, self._job.import_path, self._cache.digests, self._job.variables)

    def _load_code(self, name: str, run: Callable[[str, Arrays, Sizes], list[Arrays]]) -> Runner:
        from triton_builder.formats.python.runner import PythonRunner  # gRPC is slow to import

        return PythonRunner(self._project, name, self._job.code_of(name), self._job.scratch / "python", run)

    def _exported(self, form: ExportFormat, reference: ModelReference, steps: ArtifactSteps, folder: Path) -> Evidence:
        model, program = reference.model, self._project.program_of(reference.name)
        if from_onnx := program is not None and program.is_onnx:
            _require_onnx_settings(model)
        _require_precision(model, form, self._target.gpu, is_program=reference.is_program)
        profiles = form.profiles(model, reference.dims)
        survey = survey_model(reference, profiles, _replayed(self._job.replay))
        if model.has_front:
            front.require_known_sizes(survey.contract, model)
        if model.batching.pad:
            survey = front.with_cuttable_outputs(survey)
            front.require_harmless_in_pytorch(survey)
        survey = dataclasses.replace(survey, task_samples=task_cases(reference, survey.contract))
        survey, calibration = with_calibration(survey) if model.is_calibrated else (survey, [])
        usual = [usual_case(survey, profile) for profile in profiles]
        shapes = [profile_shapes(survey, profile, case) for profile, case in zip(profiles, usual, strict=True)]
        tables = None if from_onnx else survey.tables
        request = ExportRequest(
            model, survey.call, survey.contract, survey.example, shapes, self._target, from_onnx, tables
        )
        attempts = Attempts(form, survey, self._job.keys[reference.name], steps, calibration)
        passed = self._first_that_passes(attempts, request)
        if model.batching.pad:
            front.require_harmless_in_artifact(survey, passed.runners, passed.unbatchable)
        link_files({file: passed.entry.path(file) for file in passed.entry.record.files}, folder)
        warmup = [] if model.state else usual  # with state, a warm-up never loads
        _record_cases(folder, cases_to_record(survey, passed), warmup)
        _record_initial_state(folder, reference.initial_state)
        return self._evidence(survey, passed)

    def _evidence(self, survey: Survey, passed: Passed) -> Evidence:
        model, artifact, verdict = survey.reference.model, passed.entry.record, passed.verdict
        provenance, lowered = self._provenance(), lowering(survey, passed)
        loaded = self._reference.sources[str(model.source)]
        notes = notes_on(self._project, survey, loaded, passed.frozen, self._watcher) + verdict.notes
        gpu = None if any(runner.keeps_to_cpu for runner in passed.runners) else self._target.gpu
        is_served_on_cpu = model.instances.device == "cpu" or model.precision == "int8"
        if self._target.gpu and not gpu and not is_served_on_cpu:
            notes.append(CHECKED_ON_CPU)
        return Evidence(
            format=model.format,
            precision=model.precision,
            tf32=artifact.tf32 or ("on" if model.tf32 else "off"),
            platform=artifact.platform,
            level="checked",
            contract=survey.contract,
            unbatchable=passed.unbatchable,
            largest_request=largest_request(survey.cases),
            tolerance=survey.standard.limit,
            leeway=leeway_of(survey, passed),
            lowering=lowered,
            scales=dict(survey.standard.scales),
            route=passed.attempt.name,
            checks=[check.model_copy(update={"gpu_type": _type_of(artifact)}) for check in verdict.checks],
            left_out=list(verdict.left_out),
            measures=list(verdict.measures),
            frozen=list(dict.fromkeys(finding.as_record() for finding in passed.frozen)),
            random_outputs=survey.random_outputs,
            plans=[artifact.plan] if artifact.plan else [],
            weights=provenance["weights"],
            notes=notes,
            details=[*precision_details(survey, passed, lowered), *artifact.notes],
            tools=provenance["tools"] | artifact.tools,
            gpu=gpu,
            files=artifact.files,
        )

    def _first_that_passes(self, attempts: Attempts, request: ExportRequest) -> Passed:
        file = hint_file(self._cache, request)
        search = RouteSearch(attempts, read_hint(file) if self._job.policy.reuse else Hint())
        if (passed := search.first_that_passes(request)) is None:
            raise self._explained(attempts.survey, search.failures)
        kept = kept_modules(passed) if request.model.searches_fp32 else []
        wide_results = passed.attempt.request.wide_results or not kept
        write_hint(file, Hint(route=passed.attempt.name, keep_fp32=kept, wide_results=wide_results))
        return passed

    def _explained(self, survey: Survey, failures: Mapping[str, CheckError]) -> CheckError:
        """Returns the error to report for the failed routes."""
        route = min(failures, key=lambda route: (_RANKS.get(type(failures[route]), 2), route != "trace"))
        error, name, project = failures[route], survey.reference.name, self._project
        if isinstance(error, WrongAnswer):
            log.info("%s: looking for the cause", name)
            with reported_as(CheckError, f"the export differs from PyTorch {error.message}\n  finding out why failed"):
                error, case = explain(survey, error)
            scalars = [tensor.name for tensor in survey.contract.inputs if not tensor.shape]
            failure = Failure(
                str(project.file), list(project.overrides), name, "gpu" if self._job.gpu else "cpu", scalars
            )
            error.fix += f"\n{save_failure(self._cache.folder, failure, case)}"
        elif place := locate_operator(survey, error):
            error.message += f"\n  {place}"
        others = {other: failure.message.splitlines()[0] for other, failure in failures.items() if other != route}
        error.message += "".join(
            f"\n  also tried {other}: {textwrap.shorten(reason, 160)}" for other, reason in others.items()
        )
        return error

    def _own_code(self, reference: ModelReference, folder: Path) -> Evidence:
        evidence, cases, warmup = check_python_model(reference, self._provenance())
        link_files(files_under(self._job.code_of(reference.name)), folder / ARTIFACT)
        _record_cases(folder, cases, warmup)
        return evidence

    def _record_labels(self, reference: ModelReference, evidence: Evidence, folder: Path) -> None:
        source = self._project.spec.sources.get(reference.model.source or "")
        from_hub = None
        if source and source.huggingface:
            from_hub = self._reference.sources[str(reference.model.source)].module.model
        labels = labels_of(self._project, reference.name, from_hub)
        require_fitting(labels, evidence.contract)
        write_labels(folder, labels)

    def _task(self, name: str, folder: Path) -> Evidence:
        with needs_extra("huggingface", "a task"):
            from triton_builder.tasks.check import check_task

        # The library and the references must compute alike, whichever formats the task's models have.
        with plain_masked_attention() if self._target.gpu else nullcontext():
            evidence, cases = check_task(self._project, self._reference, name, folder / ARTIFACT, self._provenance())
        _record_cases(folder, cases, [])
        return evidence

    def _ensemble(self, reference: ModelReference, folder: Path) -> Evidence:
        name = reference.name
        log.info("%s: running its steps in PyTorch", name)
        runs = [(sizes, self._reference.chain(name, sizes, draw)) for _, sizes, draw in usual_runs(reference)]
        steps = wire(self._project, name, runs[0][1])
        named = self._project.spec.ensembles[name]
        cases = [ensemble_case(steps, sizes, run, named) for sizes, run in runs]
        usual = reference.nearest(corners(reference.dims)[1])

        def rerun() -> Arrays:
            return ensemble_case(steps, usual, self._reference.chain(name, usual, 0), named).outputs

        _record_cases(folder, cases, [])
        return Evidence(
            format="ensemble",
            platform="ensemble",
            level="compiled",  # only a server can run it
            contract=discover_contract(reference, cases),
            largest_request=largest_request(cases),
            tolerance=self._project.tolerance(name),
            scales=usual_scales(cases),
            random_outputs=random_outputs(reference, rerun),
            steps=steps,
            decoupled=any(self._project.spec.models[step.model].is_decoupled for step in steps),
            **self._provenance(),
        )

    def _provenance(self) -> dict[str, Any]:
        sources = self._reference.sources.items()
        return {
            "weights": [weights_of(self._project, name, loaded, self._watcher) for name, loaded in sources],
            "tools": {
                "triton-builder": __version__,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
            },
        }


def _type_of(artifact: Artifact) -> str | None:
    """The type of GPU that its checks ran on, if the spec lists types."""
    return artifact.plan.gpu_type if artifact.plan and artifact.plan.level == "checked" else None


def _record_cases(folder: Path, cases: Sequence[Case], warmup: Sequence[Case]) -> None:
    write_cases(folder / CASES, within_limit(cases))
    write_cases(folder / WARMUP, [dataclasses.replace(case, outputs={}) for case in warmup])


def _record_initial_state(folder: Path, state: Arrays) -> None:
    """Writes the states that are not zeros. A file's name has its digest, since deployed versions share the folder."""
    for name, array in state.items():
        if array.any():
            (folder / INITIAL_STATE).mkdir(exist_ok=True)
            digest = hashlib.sha256(content := array.tobytes()).hexdigest()
            (folder / INITIAL_STATE / f"{name}.{digest[:16]}.bin").write_bytes(content)


def _require_precision(model: Model, form: ExportFormat, gpu: Gpu | None, *, is_program: bool) -> None:
    if lack := form.builds_plans and gpu and gpu.why_lacks(model.precision):
        raise MachineError(lack, "Or build on another GPU.")
    if model.searches_fp32 and is_program:
        raise InputError(
            "keep_fp32: auto needs a PyTorch module, and its source is an exported file", "List the names."
        )


def _require_onnx_settings(model: Model) -> None:
    require_takes_onnx(model.format, model.precision)
    if idle := model.model_fields_set & {"module", "method", "constants", "batch_axis", "opset", "prepare"}:
        raise InputError(f"'{min(idle)}' needs a PyTorch module, and its source is an ONNX file", "Remove the key.")


def _replayed(folder: Path | None) -> Case | None:
    if folder is None:
        return None
    (case,) = read_cases(folder / INPUT)
    scalars = {name: case.inputs[name].reshape(()) for name in read_failure(folder).scalars}
    return dataclasses.replace(case, inputs=case.inputs | scalars)
