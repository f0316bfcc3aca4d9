"""TensorRT plans. Without a GPU the plan's ONNX graph is served, and TensorRT-RTX proves that it compiles."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_builder.core.contract import Dim, Precision
from triton_builder.core.evidence import Artifact, Evidence
from triton_builder.core.gpu import AMPERE, Gpu
from triton_builder.core.manifest import Manifest
from triton_builder.core.releases import Release
from triton_builder.core.runtime import IN_CONTAINER, Conflict, Runtime, numbers
from triton_builder.formats.base import Library, Route, Serving
from triton_builder.formats.onnx import Onnx
from triton_builder.formats.tensorrt.profiles import require_cover
from triton_builder.spec.project import resolve_dims
from triton_builder.spec.schema import Model

if TYPE_CHECKING:
    from triton_builder.core.runner import Runner
    from triton_builder.formats.request import ExportRequest

TENSORRT = Library(
    "tensorrt on a GPU",
    "tensorrt",
    "Build with --in-container, or install the server's version: pip install tensorrt==VERSION",
)
TENSORRT_RTX = Library(
    "tensorrt on a CPU", "tensorrt_rtx", "On Linux: pip install tensorrt-rtx-cu13. Elsewhere use format: onnx."
)


class TensorRt(Onnx):
    name = "tensorrt"
    precisions = ("fp32", "fp16", "bf16", "int8", "fp8")
    builds_plans = True

    def wrong_settings(self, model: Model, release: Release) -> Iterator[tuple[str, str]]:
        yield from super().wrong_settings(model, release)
        if model.is_quantized and not model.calibration:
            samples = "a few hundred real samples: .npz or .safetensors files, or a task's texts, images or audio"
            yield "calibration", f"a plan in {model.precision} finds its scales on data. Give the path of {samples}"
        if model.instances.kind == "cpu":
            yield "instances", "kind 'cpu' does not go with a TensorRT plan"

    def libraries(self, *, on_gpu: bool) -> Sequence[Library]:
        return [TENSORRT if on_gpu else TENSORRT_RTX]

    def needs_gpu(self, model: Model, *, on_gpu: bool) -> bool:
        return on_gpu or super().needs_gpu(model, on_gpu=on_gpu)

    def wrong_sizes(self, model: Model, dims: dict[str, Dim]) -> Iterator[tuple[str, str]]:
        try:
            require_cover(dims, self.profiles(model, dims))
        except ValueError as error:
            yield "profiles", str(error)

    def profiles(self, model: Model, dims: dict[str, Dim]) -> list[dict[str, Dim]]:
        return [resolve_dims(profile, dims) for profile in model.profiles] or [dims]

    def routes(self, request: "ExportRequest") -> dict[str, Route]:
        from triton_builder.formats.onnx.export import routes
        from triton_builder.formats.onnx.runner import choose_providers
        from triton_builder.formats.tensorrt.bounds import blank_bad_rows
        from triton_builder.formats.tensorrt.plan import library

        library(request.target.gpu)  # report a missing library before the export
        if not request.target.gpu:
            choose_providers(request.model.precision, None)  # raises if its graph cannot be checked here
        found = routes(request, blank_bad_rows)
        # A plan has no way to fail a request.
        return {name: dataclasses.replace(route, can_guard=False) for name, route in found.items()}

    def compile_settings(self, model: Model) -> dict[str, object]:
        return model.model_dump(include={"tensorrt", "tf32"})

    def compile(self, request: "ExportRequest", exported: Path, artifact: Artifact, folder: Path) -> Artifact:
        from triton_builder.formats.tensorrt.plan import build_plan

        return build_plan(request, exported, artifact, folder)

    def load(self, request: "ExportRequest", artifact: Artifact, folder: Path) -> Sequence["Runner"]:
        if not (request.target.gpu and artifact.plan):
            return super().load(request, artifact, folder)
        from triton_builder.formats.tensorrt.plan import library
        from triton_builder.formats.tensorrt.runner import load_plan

        return load_plan(library(request.target.gpu), folder / artifact.plan.file, request.contract, request.profiles)

    def load_with_fixed_noise(self, request: "ExportRequest", artifact: Artifact, exported: Path) -> Sequence["Runner"]:
        """On a GPU this builds a second plan, which differs only in where its noise comes from."""
        from triton_builder.formats.onnx.export import copy_with_fixed_noise

        folder = graph = copy_with_fixed_noise(request, exported)
        if request.target.gpu:
            folder = Path(tempfile.mkdtemp(dir=request.target.scratch))
            artifact = self.compile(request, graph, artifact, folder)
        return self.load(request, artifact, folder)

    def serving(self, evidence: Evidence, model: Model, release: Release) -> Serving:
        plans = evidence.plans
        if evidence.has_stand_in:
            files = plans[0].file if len(plans) == 1 else f"each of {' and '.join(plan.file for plan in plans)}"
            note = (
                f"Built without a GPU, so Triton serves the plan's ONNX graph; {files} shows that the graph parses and "
                "the profiles are sound. Triton does not load it, and it has not been run."
            )
            return dataclasses.replace(super().serving(evidence, model, release), details=[note])
        by_capability = {plan.gpu.compute_capability: plan.file for plan in plans if plan.gpu_type and plan.gpu}
        profiles = [str(index) for index in range(len(plans[0].profiles))]  # Triton defaults to the first only
        return Serving(
            {"platform": evidence.platform, "cc_model_filenames": by_capability},
            instances={"kind": "KIND_GPU", "profile": profiles},
        )

    def conflicts(self, manifest: Manifest, runtime: Runtime) -> Iterator[Conflict]:
        if not manifest.serves_plan:
            return
        plan = manifest.plans[0]  # all plans have the same settings
        if theirs := numbers(runtime.tensorrt):
            # A short version, such as the table's 10.9, stands for all that begin with it.
            ours = numbers(plan.library_version)[: len(theirs)]
            theirs = theirs[: len(ours)]
            if ours != theirs and not (plan.version_compatible and ours < theirs):
                has = f"{runtime.name} has TensorRT {runtime.tensorrt}"
                yield Conflict(
                    f"TensorRT {plan.library_version} built it, and {has}", IN_CONTAINER, runtime.tensorrt_is_reported
                )
        if strangers := [gpu for gpu in runtime.gpus if not _loads_on(manifest, gpu)]:
            built_on = " and ".join(str(plan.gpu) for plan in manifest.plans)
            yield Conflict(
                f"its plan is for {built_on}, and the server has {strangers[0]}",
                "Build for the server's type of GPU, or set tensorrt.hardware_compatibility: ampere_plus.",
                # On a machine with several types, `instances.gpus` may keep the model off this one.
                len(strangers) == len(runtime.gpus),
            )

    def tuned_precisions(self, *, on_gpu: bool, asked_for: bool) -> Sequence[Precision]:
        """Returns none on a CPU, which would serve the ONNX graph that the onnx format already covers."""
        return ("fp16", "fp32", "bf16", "int8", "fp8") if on_gpu else ()

    def tuned_settings(self, *, on_gpu: bool, batches: bool, at_opt: bool) -> Sequence[dict[str, Any]]:
        """Triton captures CUDA graphs at the opt shape only, and never uses them for a model that does not batch."""
        return [{"config": {"optimization": {"cuda": {"graphs": True}}}}] if on_gpu and batches and at_opt else []


def _loads_on(manifest: Manifest, gpu: Gpu) -> bool:
    if manifest.compute_capabilities is None:
        return numbers(gpu.compute_capability) >= (AMPERE, 0)
    return gpu.compute_capability in manifest.compute_capabilities
