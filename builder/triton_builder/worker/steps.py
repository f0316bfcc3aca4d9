"""From a loaded source to a cache entry: run, discover, export, check, record."""

import functools
import logging
import os
import platform
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from triton_builder import __version__
from triton_builder.cache.facts import World
from triton_builder.cache.store import ARTIFACT, CASES, WARMUP, Cache
from triton_builder.cache.watcher import Watcher
from triton_builder.cases import Case, at_least_1d, within_limit, write_cases
from triton_builder.check.artifact import Checker
from triton_builder.check.discovery import discover_contract, why_unbatchable
from triton_builder.check.sizes import sizes_to_check, sizes_to_export
from triton_builder.contract import Dim, corners
from triton_builder.eager.call import Boundary
from triton_builder.eager.ensemble import ensemble_case, wire
from triton_builder.eager.reference import Reference, to_tensors
from triton_builder.eager.user_code import reported_as
from triton_builder.errors import CheckError, MachineError, at
from triton_builder.export import routes_for
from triton_builder.export.job import Artifact, Job, Profile
from triton_builder.record import Record, Weights
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.worker.launch import Order

log = logging.getLogger(__name__)


class Workshop:
    def __init__(self, order: Order, watcher: Watcher) -> None:
        self._order = order
        self._project = order.project
        self._watcher = watcher
        self._cache = Cache(order.cache)
        self._reference = Reference(order.project, order.sources, _prepare_torch(on_gpu=order.gpu is not None))

    def build(self, name: str) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._order.scratch)) / "entry"
        (folder / ARTIFACT).mkdir(parents=True)
        with at(name), torch.no_grad():
            record = self._ensemble(name, folder) if self._project.steps(name) else self._model(name, folder)
        world = World(self._project.folder, self._order.import_path, self._cache.digests)
        entry = self._cache.store(self._order.keys[name], folder, record, self._watcher.facts(world))
        self._cache.digests.save()
        return entry

    def _model(self, name: str, folder: Path) -> Record:
        project, reference = self._project, self._reference
        model, dims, profiles = project.spec.models[name], project.dims(name), project.profiles(name)
        sizes = sizes_to_check(dims, profiles, project.spec.seed)
        log.info("%s: running PyTorch at %d sizes", name, len(sizes))
        cases = [reference.case(name, size) for size in sizes]
        # Other values than any case has, so that one baked into the export is noticed.
        example = reference.case(name, sizes_to_export(dims), draw=1)
        contract = discover_contract(dims, [*cases, example])
        tolerance = project.tolerance(name)
        strictest = min(tolerance, DEFAULT_TOLERANCE["fp32"])
        unbatchable = why_unbatchable(contract, cases, functools.partial(reference.run, name), strictest)
        with reported_as(CheckError, f"it cannot be converted to {model.precision}"):
            module = Boundary(reference.call(name), contract, model.precision)
        job = Job(
            name=name,
            model=model,
            module=module,
            example=tuple(to_tensors(at_least_1d(example.inputs), reference.device).values()),
            contract=contract,
            profiles=[_profile_shapes(profile, cases) for profile in profiles],
            check=Checker(cases, functools.partial(reference.case, name), example.sizes, model.precision, tolerance),
            release=project.release,
            gpu=self._order.gpu,
            folder=folder / ARTIFACT,
            scratch=folder.parent,
            cache=self._cache.folder,
        )
        route, artifact = _first_route_that_holds(job)
        write_cases(folder / CASES, within_limit(cases))
        usual = [_usual_case(profile, cases) for profile in profiles]
        write_cases(folder / WARMUP, [Case(case.sizes, case.inputs, {}) for case in usual])
        return Record(
            format=model.format,
            precision=model.precision,
            platform=artifact.platform,
            level="checked",
            contract=contract,
            unbatchable=unbatchable,
            tolerance=tolerance,
            route=route,
            checks=artifact.checks,
            plan=artifact.plan,
            weights=self._weights(),
            notes=self._notes(name),
            tools=_tools() | artifact.tools,
            gpu=self._order.gpu,
        )

    def _ensemble(self, name: str, folder: Path) -> Record:
        project, dims = self._project, self._project.dims(name)
        log.info("%s: running its steps in PyTorch", name)
        runs = [
            (sizes, {step: self._reference.case(step, sizes) for step in project.steps(name)})
            for sizes in sizes_to_check(dims, [], project.spec.seed)
        ]
        steps = wire(project, name, runs[0][1])
        cases = [ensemble_case(steps, sizes, run) for sizes, run in runs]
        write_cases(folder / CASES, within_limit(cases))
        return Record(
            format="ensemble",
            platform="ensemble",
            level="compiled",  # only a server can run it
            contract=discover_contract(dims, cases),
            tolerance=project.tolerance(name),
            steps=steps,
            weights=self._weights(),
            tools=_tools(),
        )

    def _notes(self, name: str) -> list[str]:
        """What is allowed, and yet more often a slip than a choice."""
        call, source = self._reference.call(name), self._project.spec.sources[self._project.spec.models[name].source]
        notes = []
        if len(call.bound_by_order) > 1:
            pairs = ", ".join(f"{parameter}={tensor}" for parameter, tensor in call.bound_by_order.items())
            notes.append(f"These inputs name no parameter, so they are passed by order: {pairs}.")
        loads = source.checkpoint or source.depends_on or self._watcher.saw_data()
        if not loads and any(True for _ in call.module.parameters()):
            notes.append("Its source has no checkpoint and its factory read no file, so the weights may be untrained.")
        return notes

    def _weights(self) -> list[Weights]:
        weights = []
        for source in (self._project.spec.sources[name] for name in self._order.sources):
            if source.checkpoint:
                digest = self._cache.digests.file(self._project.path(source.checkpoint))
                origin = Weights(
                    factory=_portable(source.factory), checkpoint=_portable(source.checkpoint), sha256=digest
                )
            else:
                origin = Weights(factory=_portable(source.factory), hub=self._watcher.hub_commits())
            weights.append(origin)
        return weights


def _first_route_that_holds(job: Job) -> tuple[str, Artifact]:
    failures = []
    for name, route in routes_for(job).items():
        log.info("%s: exporting to %s (%s) and checking", job.name, job.model.format, name)
        try:
            with reported_as(CheckError, f"the {job.model.precision} export failed", _export_fix(job)):
                return name, route()
        except CheckError as error:
            log.debug("route %s: %s", name, error)
            failures.append((name, error))
            shutil.rmtree(job.folder)
            job.folder.mkdir()
    (_, first), *others = failures
    first.message += "".join(
        f"\nThe {name} route failed too: {error.message.splitlines()[0]}" for name, error in others
    )
    raise first


def _export_fix(job: Job) -> str:
    changes = ["precision: fp32"] * (job.model.precision != "fp32") + ["format: torchscript"] * (
        job.model.format != "torchscript"
    )
    return "--verbose shows the traceback." + (f" Or try {' or '.join(changes)}." if changes else "")


def _usual_case(profile: Mapping[str, Dim], cases: Sequence[Case]) -> Case:
    return next(case for case in cases if case.sizes == corners(profile)[1])


def _profile_shapes(profile: Mapping[str, Dim], cases: Sequence[Case]) -> Profile:
    """Shapes come from examples, since only running an encoder tells what its decoder will be given."""
    inside = [case.served() for case in cases if all(size in profile[dim].sizes for dim, size in case.sizes.items())]
    shapes = {}
    for name, usual in _usual_case(profile, inside).inputs.items():
        axes = list(zip(*(case.inputs[name].shape for case in inside), strict=True))
        shapes[name] = [[min(axis) for axis in axes], list(usual.shape), [max(axis) for axis in axes]]
    return shapes


def _prepare_torch(*, on_gpu: bool) -> str:
    """Returns the device to work on."""
    torch.backends.mha.set_fastpath_enabled(False)  # its fused kernels have no ONNX form
    if not on_gpu:
        return "cpu"
    if not torch.cuda.is_available():
        raise MachineError(
            f"the target is the GPU, but torch {torch.__version__} cannot use it",
            "Install a CUDA build of torch that suits the driver, or build with --target cpu.",
        )
    torch.backends.cudnn.allow_tf32 = False  # the reference must be true fp32
    return "cuda"


def _tools() -> dict[str, str]:
    return {
        "triton-builder": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def _portable(written: str) -> str:
    return os.path.basename(written) if os.path.isabs(written) or written.startswith("~") else written
