"""AOTInductor packages, for the `torch_aoti` platform of Triton's PyTorch back end."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from triton_builder.core.contract import Precision
from triton_builder.core.errors import InputError, MachineError
from triton_builder.core.evidence import Artifact, Evidence
from triton_builder.core.manifest import Manifest
from triton_builder.core.releases import Release
from triton_builder.core.runtime import IN_CONTAINER, Conflict, Runtime, numbers
from triton_builder.formats.base import ExportFormat, Route, Serving, indexed_names
from triton_builder.spec.schema import Model

if TYPE_CHECKING:
    from triton_builder.core.runner import Runner
    from triton_builder.formats.request import ExportRequest

FIRST_RELEASE = "26.03"
FIRST_WITH_ANY_INPUTS = "26.05"  # before that, the back end loads only models with two inputs
FIRST_THAT_BATCHES = "26.07"  # before that, it merges requests and does not split their outputs


class Aoti(ExportFormat):
    name = "aoti"
    has_threads = False  # the back end reads no parameters
    # Without it, a package does not check the strides and the sizes that its own graph relies on.
    server_environment = {"AOTI_RUNTIME_CHECK_INPUTS": "1"}

    def wrong_settings(self, model: Model, release: Release) -> Iterator[tuple[str, str]]:
        yield from super().wrong_settings(model, release)
        if release.tag < FIRST_RELEASE:
            yield "format", f"Triton {release.tag} cannot load aoti packages; set 'triton' to {FIRST_RELEASE} or later"
        if model.state:
            yield "state", "Triton runs no sequences on an aoti package; choose another format"
        if len(model.instances.gpus) > 1:
            yield "instances", "all instances of a package share one loader, so it runs on one GPU"

    def require_programs(self) -> None:
        if not shutil.which(compiler := os.environ.get("CXX", "g++")):
            raise MachineError(
                f"format aoti needs a C++20 compiler, and there is no {compiler}", "Install g++, or set CXX."
            )

    def needs_gpu(self, model: Model, *, on_gpu: bool) -> bool:
        return on_gpu

    def export_settings(self, model: Model, release: Release) -> dict[str, object]:
        return {"format": self.name, "tf32": model.tf32}

    def routes(self, request: "ExportRequest") -> dict[str, Route]:
        from triton_builder.formats.aoti.export import routes

        return routes(request)

    def load(self, request: "ExportRequest", artifact: Artifact, folder: Path) -> list["Runner"]:
        from triton_builder.formats.aoti.export import PackageRunner

        with request.exporting():
            return [PackageRunner(folder / "model.pt2", request.contract, request.target.device)]

    def serving(self, evidence: Evidence, model: Model, release: Release) -> Serving:
        # The back end never compares an instance's device with the package's.
        built_for, asked = "gpu" if evidence.gpu else "cpu", model.instances.device
        if asked not in ("auto", built_for):
            raise InputError(
                f"instances: a package built for the {built_for} cannot run on a {asked}",
                f"Build with --target {asked}.",
            )
        instances = {"kind": "KIND_GPU", "gpus": model.instances.gpus or [0]} if evidence.gpu else {"kind": "KIND_CPU"}
        can_batch = release.tag >= FIRST_THAT_BATCHES
        return Serving(
            {"backend": "pytorch", "platform": evidence.platform},
            instances,
            unbatchable=None if can_batch else f"Triton batches aoti packages from {FIRST_THAT_BATCHES} on",
            names=indexed_names(evidence.contract),
            notes=["The back end reads no parameters, so 'threads' has no effect."] if model.threads else [],
        )

    def runtime_package(self, manifest: Manifest) -> str:
        return "torch"

    def conflicts(self, manifest: Manifest, runtime: Runtime) -> Iterator[Conflict]:
        built_by, served_by = manifest.tools["torch"], numbers(runtime.torch)[:2]
        if served_by and numbers(built_by)[:2] != served_by:
            problem = f"torch {built_by} compiled it, so torch {runtime.torch} in {runtime.name} may not load it"
            yield Conflict(problem, IN_CONTAINER, certain=False)
        if manifest.triton < FIRST_WITH_ANY_INPUTS and len(manifest.contract.inputs) != 2:
            problem = f"by its source, Triton {manifest.triton} loads only packages with two inputs"
            yield Conflict(problem, f"Set 'triton' to {FIRST_WITH_ANY_INPUTS} or later.", certain=False)
        if manifest.gpu and runtime.gpus and not any(map(manifest.gpu.is_like, runtime.gpus)):
            problem = f"it is compiled for {manifest.gpu}, and the server has {runtime.gpus[0]}"
            yield Conflict(problem, "Build on the server's type of GPU.", certain=True)

    def tuned_precisions(self, *, on_gpu: bool, asked_for: bool) -> Sequence[Precision]:
        """Returns none unless aoti was asked for: it takes minutes to compile, and is tied to this torch version."""
        return () if not asked_for else self.precisions if on_gpu else ("fp32", "bf16")
