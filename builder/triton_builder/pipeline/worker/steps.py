"""From a loaded source to a cache entry: survey, export, check, record."""

import dataclasses
import functools
import logging
import platform
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from triton_builder import __version__
from triton_builder.core.cases import SWEEP, Case, largest_request, within_limit
from triton_builder.core.errors import CheckError, InputError, MachineError, at
from triton_builder.core.evidence import Check, Evidence, Weights
from triton_builder.core.runner import Runner
from triton_builder.formats.base import Job
from triton_builder.formats.python.check import check_python_model
from triton_builder.pipeline.executors.local import Order
from triton_builder.pipeline.worker.provenance import notes_on, weights_of
from triton_builder.pipeline.worker.routes import NoRouteHolds, first_route_that_holds
from triton_builder.sources.eager.call import Boundary
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.ensemble import ensemble_case, wire
from triton_builder.sources.reference import Reference
from triton_builder.spec.schema import Model
from triton_builder.system.cache.facts import MachineState
from triton_builder.system.cache.store import ARTIFACT, CASES, WARMUP, Cache
from triton_builder.system.cache.watcher import Watcher
from triton_builder.system.case_files import read_cases, write_cases
from triton_builder.system.hardware import find_gpu
from triton_builder.verification.artifact import WrongAnswer, check_cases, infer
from triton_builder.verification.compare import usual_scales
from triton_builder.verification.discovery import discover_contract
from triton_builder.verification.explain import explain
from triton_builder.verification.failures import INPUT, Failure, read_failure, save_failure
from triton_builder.verification.profiles import profile_shapes, usual_case
from triton_builder.verification.survey import Survey

log = logging.getLogger(__name__)


class Workshop:
    def __init__(self, order: Order, watcher: Watcher) -> None:
        self._order = order
        self._project = order.project
        self._watcher = watcher
        self._cache = Cache(order.cache)
        self._gpu = order.gpu and find_gpu()  # the card itself: the order may name only its type
        device = _prepare_torch(on_gpu=order.gpu is not None)
        self._reference = Reference(order.project, order.sources, device, order.scratch / "python")

    def build(self, name: str) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._order.scratch)) / "entry"
        (folder / ARTIFACT).mkdir(parents=True)
        with at(name), torch.no_grad():
            if self._project.steps(name):
                record = self._ensemble(name, folder)
            elif self._project.spec.models[name].format == "python":
                fields = check_python_model(self._project, self._reference, name, folder)
                record = Evidence(**fields, weights=self._weights(), tools=_tools())
            else:
                record = self._model(name, folder)
        state = MachineState(self._project.folder, self._order.import_path, self._cache.digests, self._order.variables)
        entry = self._cache.store(self._order.keys[name], folder, record, self._watcher.facts(state))
        self._cache.digests.save()
        return entry

    def _model(self, name: str, folder: Path) -> Evidence:
        project, program = self._project, self._project.program_of(name)
        from_onnx = program is not None and program.is_onnx
        if from_onnx:
            _require_onnx_settings(project.spec.models[name])
        survey = Survey(project, self._reference, name, _replayed(self._order.replay))
        model, profiles = survey.model, project.profiles(name)
        with reported_as(CheckError, f"it cannot be converted to {model.precision}"):
            module = Boundary(survey.call if from_onnx else survey.call.in_precision(), survey.contract)
        usual = [usual_case(survey, profile) for profile in profiles]
        unbatchable = survey.unbatchable

        def check(runners: Sequence[Runner]) -> list[Check]:
            nonlocal unbatchable
            checks = check_cases(runners, survey.cases, survey.limit)
            unbatchable = survey.unbatchable or survey.why_neighbours_matter(functools.partial(infer, runners))
            return checks

        job = Job(
            name=name,
            model=model,
            call=survey.call,
            from_onnx=from_onnx,
            module=module,
            scripted=lambda: Boundary(survey.call.scripted(), survey.contract),
            example=survey.example,
            device=survey.device,
            contract=survey.contract,
            profiles=[profile_shapes(survey, profile, case) for profile, case in zip(profiles, usual, strict=True)],
            check=check,
            release=project.release,
            gpu=self._gpu,
            gpu_type=project.gpu_type,
            folder=folder / ARTIFACT,
            scratch=folder.parent,
            cache=self._cache.folder,
        )
        try:
            route, artifact = first_route_that_holds(job, survey.example_at, trace_last=bool(survey.blind_spots))
        except NoRouteHolds as outcome:
            raise self._explained(name, survey, outcome.failures) from next(iter(outcome.failures.values()))
        write_cases(folder / CASES, within_limit([case for case in survey.cases if case.why != SWEEP]))
        write_cases(folder / WARMUP, [dataclasses.replace(case, outputs={}) for case in usual])
        return Evidence(
            format=model.format,
            precision=model.precision,
            platform=artifact.platform,
            level="checked",
            contract=survey.contract,
            unbatchable=unbatchable,
            tf32=artifact.tf32 or ("on" if model.tf32 else "off"),
            largest_request=largest_request(survey.cases),
            tolerance=survey.limit.tolerance,
            scales=dict(survey.limit.scales),
            route=route,
            checks=artifact.checks,
            plans=[artifact.plan] if artifact.plan else [],
            weights=self._weights(),
            notes=notes_on(project, survey, self._reference.sources[str(model.source)], route, self._watcher),
            tools=_tools() | artifact.tools,
            gpu=self._gpu,
        )

    def _explained(self, name: str, survey: Survey, failures: Mapping[str, CheckError]) -> CheckError:
        """A wrong answer says more than a route that would not even export."""
        route = min(failures, key=lambda route: (not isinstance(failures[route], WrongAnswer), route != "trace"))
        error = failures[route]
        if isinstance(error, WrongAnswer):
            log.info("%s: looking for the cause", name)
            with reported_as(CheckError, f"the export differs from PyTorch {error.message}\n  finding out why failed"):
                error, case = explain(survey, error)
            project, scalars = self._project, [tensor.name for tensor in survey.contract.inputs if not tensor.shape]
            failure = Failure(
                str(project.file), list(project.overrides), name, "gpu" if self._order.gpu else "cpu", scalars
            )
            error.fix += f"\n{save_failure(self._cache.folder, failure, case)}"
        others = {other: failure.message.splitlines()[0] for other, failure in failures.items() if other != route}
        error.message += "".join(f"\n  also tried {other}: {reason[:160]}" for other, reason in others.items())
        return error

    def _ensemble(self, name: str, folder: Path) -> Evidence:
        project, dims = self._project, self._project.dims(name)
        log.info("%s: running its steps in PyTorch", name)
        runs = [
            (sizes, self._reference.chain(name, sizes, draw)) for _, sizes, draw in self._reference.usual_runs(name)
        ]
        steps = wire(project, name, runs[0][1])
        cases = [ensemble_case(steps, sizes, run) for sizes, run in runs]
        write_cases(folder / CASES, within_limit(cases))
        return Evidence(
            format="ensemble",
            platform="ensemble",
            level="compiled",  # only a server can run it
            contract=discover_contract(dims, cases),
            largest_request=largest_request(cases),
            tolerance=project.tolerance(name),
            scales=usual_scales(cases),
            steps=steps,
            weights=self._weights(),
            tools=_tools(),
        )

    def _weights(self) -> list[Weights]:
        sources = self._reference.sources.items()
        return [weights_of(self._project, name, loaded, self._watcher) for name, loaded in sources]


def _require_onnx_settings(model: Model) -> None:
    if model.format == "torchscript" or model.precision == "bf16":
        raise InputError("an ONNX file can become the formats onnx and tensorrt, in fp32, fp16 or int8")
    if idle := model.model_fields_set & {"module", "method", "constants", "batch_axis", "opset", "prepare"}:
        raise InputError(f"'{min(idle)}' needs a PyTorch module, and its source is an ONNX file", "Remove the key.")


def _replayed(folder: Path | None) -> Case | None:
    if folder is None:
        return None
    (case,) = read_cases(folder / INPUT)
    scalars = {name: case.inputs[name].reshape(()) for name in read_failure(folder).scalars}
    return dataclasses.replace(case, inputs=case.inputs | scalars)


def _prepare_torch(*, on_gpu: bool) -> str:
    """Returns the device to work on."""
    if not on_gpu:
        return "cpu"
    if not torch.cuda.is_available():
        raise MachineError(
            f"the target is the GPU, but torch {torch.__version__} cannot use it",
            "Install a CUDA build of torch that suits the driver, or build with --target cpu.",
        )
    return "cuda"


def _tools() -> dict[str, str]:
    return {"triton-builder": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
