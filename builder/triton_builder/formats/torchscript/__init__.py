"""TorchScript, for Triton's PyTorch back end."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from triton_builder.core.contract import Precision
from triton_builder.core.evidence import Artifact, Evidence
from triton_builder.core.manifest import Manifest
from triton_builder.core.releases import Release
from triton_builder.core.runtime import IN_CONTAINER, Conflict, Runtime, numbers
from triton_builder.formats.base import ExportFormat, Library, Route, Serving, indexed_names, threads_parameter
from triton_builder.spec.schema import Model

if TYPE_CHECKING:
    from triton_builder.core.runner import Runner
    from triton_builder.formats.request import ExportRequest

# libtorch profiles a graph's first run and compiles fused kernels in the next, which on a GPU takes seconds.
GPU_WARMUP_RUNS = 3


class TorchScript(ExportFormat):
    name = "torchscript"

    def libraries(self, *, on_gpu: bool) -> Sequence[Library]:
        return [Library("torchscript", "torch", "pip install torch")]

    def export_settings(self, model: Model, release: Release) -> dict[str, object]:
        return {"format": self.name, "tf32": model.tf32}

    def routes(self, request: "ExportRequest") -> dict[str, Route]:
        from triton_builder.formats.torchscript.export import routes

        return routes(request)

    def load(self, request: "ExportRequest", artifact: Artifact, folder: Path) -> list["Runner"]:
        from triton_builder.formats.torchscript.export import TorchScriptRunner

        arguments = folder / "model.pt", request.contract, "cuda" if request.serving_gpu else "cpu"
        with request.exporting():
            runners: list[Runner] = [TorchScriptRunner(*arguments)]
            # A GPU's fused kernels compute in fp32, which hides rounding. Triton's first runs of a graph are not fused.
            if request.serving_gpu and request.model.precision != "fp32":
                runners.insert(0, TorchScriptRunner(*arguments, fuses=False))
        return runners

    def serving(self, evidence: Evidence, model: Model, release: Release) -> Serving:
        config = {"platform": evidence.platform} | threads_parameter("INTRA_OP_THREAD_COUNT", model)
        names = indexed_names(evidence.contract) if evidence.contract.state else {}
        return Serving(config, names=names, warmup_runs=GPU_WARMUP_RUNS if evidence.gpu else 1)

    def runtime_package(self, manifest: Manifest) -> str:
        return "torch"

    def conflicts(self, manifest: Manifest, runtime: Runtime) -> Iterator[Conflict]:
        built_by, served_by = manifest.tools["torch"], numbers(runtime.torch)[:2]
        if served_by and numbers(built_by)[:2] > served_by:
            problem = f"torch {built_by} wrote it, so torch {runtime.torch} in {runtime.name} may not load it"
            yield Conflict(problem, IN_CONTAINER, certain=False)

    def tuned_precisions(self, *, on_gpu: bool, asked_for: bool) -> Sequence[Precision]:
        """Leaves out fp16 on a CPU, where it is no faster than fp32."""
        return self.precisions if on_gpu else ("fp32", "bf16")
