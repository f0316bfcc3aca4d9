"""ONNX, for Triton's ONNX Runtime back end and as the input to TensorRT."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_builder.core.contract import Precision
from triton_builder.core.evidence import Artifact, Evidence
from triton_builder.core.manifest import Manifest
from triton_builder.core.releases import Release
from triton_builder.formats.base import ExportFormat, Library, Quantize, Route, Serving, threads_parameter
from triton_builder.spec.schema import Model

if TYPE_CHECKING:
    from triton_builder.core.cases import Arrays
    from triton_builder.core.runner import Runner
    from triton_builder.formats.request import ExportRequest

LEAST_OPSET = {"int8": 13, "fp8": 19}  # for Q/DQ nodes with a scale for each channel


class Onnx(ExportFormat):
    name = "onnx"
    precisions: Sequence[Precision] = ("fp32", "fp16", "bf16", "int8")
    takes_onnx = True

    def wrong_settings(self, model: Model, release: Release) -> Iterator[tuple[str, str]]:
        yield from super().wrong_settings(model, release)
        if model.opset > release.onnx_opset:
            yield "opset", f"Triton {release.tag} loads opsets up to {release.onnx_opset}"
        least = LEAST_OPSET[model.precision] if model.is_calibrated else 0
        if "opset" in model.model_fields_set and model.opset < least:
            yield "opset", f"calibrated {model.precision} needs at least {least}"

    def libraries(self, *, on_gpu: bool) -> Sequence[Library]:
        return [Library("onnx", "onnxruntime", "pip install onnxruntime")]

    def needs_gpu(self, model: Model, *, on_gpu: bool) -> bool:
        return model.precision == "bf16"

    def may_differ_on_cpu(self, model: Model) -> bool:
        """ONNX Runtime's kernels for the two devices disagree about NaN and infinities."""
        return model.instances.device == "auto" and not self.needs_gpu(model, on_gpu=True)

    def export_settings(self, model: Model, release: Release) -> dict[str, object]:
        own = model.model_dump(include={"opset", "external_data"})
        return own | {"format": self.name, "triton": [release.onnx_ir, release.onnx_opset]}

    def routes(self, request: "ExportRequest") -> dict[str, Route]:
        from triton_builder.formats.onnx.bounds import enforce_bounds
        from triton_builder.formats.onnx.export import routes
        from triton_builder.formats.onnx.runner import choose_providers

        choose_providers(request.model.precision, request.serving_gpu)  # raises if it cannot be checked here
        return routes(request, enforce_bounds)

    def quantizer(self, request: "ExportRequest", exported: Path, batches: Sequence["Arrays"]) -> Quantize:
        from triton_builder.formats.onnx.qdq import Quantizer

        return Quantizer(request, exported, batches, for_tensorrt=self.builds_plans).write

    def load(self, request: "ExportRequest", artifact: Artifact, folder: Path) -> Sequence["Runner"]:
        from triton_builder.formats.onnx.runner import OnnxRunner, graph_file

        precision = "fp16" if request.half_remainder else request.model.precision
        arguments = graph_file(folder), request.contract, precision, request.serving_gpu
        as_written = self.builds_plans and request.model.is_calibrated
        is_kept_off_gpu = request.target.gpu and not request.serving_gpu
        with request.exporting():
            return [OnnxRunner(*arguments, as_written=as_written, stands_for_gpu=not is_kept_off_gpu)]

    def load_with_fixed_noise(self, request: "ExportRequest", artifact: Artifact, exported: Path) -> Sequence["Runner"]:
        from triton_builder.formats.onnx.export import copy_with_fixed_noise

        return self.load(request, artifact, copy_with_fixed_noise(request, exported))

    def serving(self, evidence: Evidence, model: Model, release: Release) -> Serving:
        on_cpu = model.instances.kind == "cpu"
        if model.is_quantized and model.instances.device == "auto":
            on_cpu = True  # ONNX Runtime has no GPU kernels for this int8
        optimization: dict[str, Any] = {}
        if evidence.precision == "fp16":
            optimization["graph"] = {"level": 1}  # without the CPU layout passes, which crash on some fp16 graphs
        if self.builds_plans and model.is_calibrated:
            optimization["graph"] = {"level": 2}  # no fusions, so that it rounds just where the plan's graph says
        if evidence.tf32 == "off" and not on_cpu:  # ONNX Runtime's default is on
            cuda = {"name": "cuda", "parameters": {"use_tf32": "0"}}
            optimization["execution_accelerators"] = {"gpu_execution_accelerator": [cuda]}
        config: dict[str, Any] = {"platform": evidence.platform} | threads_parameter("intra_op_thread_count", model)
        if not on_cpu:  # the default times every cuDNN algorithm at each new shape; 1 chooses by a heuristic
            config.setdefault("parameters", {})["cudnn_conv_algo_search"] = {"string_value": "1"}
        return Serving(
            config | ({"optimization": optimization} if optimization else {}),
            instances={"kind": "KIND_CPU"} if on_cpu else {},
            needs_gpu=evidence.precision == "bf16",
        )

    def runtime_package(self, manifest: Manifest) -> str:
        return "onnxruntime"

    def tuned_precisions(self, *, on_gpu: bool, asked_for: bool) -> Sequence[Precision]:
        return ("fp16", "fp32") if on_gpu else ("fp32", "int8")
