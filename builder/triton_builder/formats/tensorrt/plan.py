"""Builds a model's plan from its ONNX graph."""

import importlib
from pathlib import Path
from typing import Any, Literal

import onnx

from triton_builder.core.errors import MachineError
from triton_builder.core.evidence import PLAN_PLATFORM, Artifact, Plan
from triton_builder.core.gpu import Gpu
from triton_builder.formats.onnx.bounds import enforce_sizes
from triton_builder.formats.onnx.runner import graph_file
from triton_builder.formats.request import ExportRequest
from triton_builder.formats.tensorrt import TENSORRT, TENSORRT_RTX
from triton_builder.formats.tensorrt.builder import compile_plan
from triton_builder.system.digests import digest_of
from triton_builder.system.files import files_under, link_files

FUSED_ATTENTION = b"_gemm_mha_"


def library(gpu: Gpu | None) -> Any:
    """Imports and returns TensorRT, or TensorRT-RTX if there is no GPU."""
    wanted = TENSORRT if gpu else TENSORRT_RTX
    try:
        return importlib.import_module(wanted.module)
    except (ImportError, OSError) as error:
        raise MachineError(
            f"format tensorrt needs {wanted.module} for this target, which does not import: {error}", wanted.fix
        ) from error


def build_plan(request: ExportRequest, exported: Path, graph: Artifact, folder: Path) -> Artifact:
    """Builds the plan in `folder`. Without a GPU it adds the ONNX graph, which Triton then serves."""
    gpu, gpu_type, settings = request.target.gpu, request.target.gpu_type, request.model.tensorrt
    trt = library(gpu)
    architecture = f"sm{gpu_type.compute_capability.replace('.', '')}" if gpu_type else ""
    file = ".".join(filter(None, ["model", architecture, "plan" if gpu else "rtx.plan"]))
    timings = request.target.timings / digest_of([trt.__name__, trt.__version__, gpu])[:32]
    if not gpu:
        # These say where a plan may be loaded. This one is never loaded, and TensorRT-RTX has neither.
        settings = settings.model_copy(update={"version_compatible": False, "hardware_compatibility": "none"})
    # TensorRT builds for the local GPU. TensorRT-RTX takes a target, or else builds for all that it supports.
    is_told = architecture not in ("", "sm75") and not gpu  # on Turing it lacks operations that TensorRT has
    rtx_target = getattr(trt.ComputeCapability, architecture.upper(), None) if is_told else None
    if request.model.precision == "fp8" and rtx_target is None and not gpu:
        rtx_target = trt.ComputeCapability.SM89  # the first that has fp8
    content = compile_plan(
        trt,
        graph_file(exported),
        request.profiles,
        settings,
        tf32=request.model.tf32,
        timings=timings,
        rtx_target=rtx_target,
    )
    (folder / file).write_bytes(content)
    plan = Plan(
        file=file,
        library=trt.__name__,
        library_version=trt.__version__,
        level="checked" if gpu else "compiled",
        gpu_type=gpu_type.name if gpu_type else None,
        gpu=gpu,
        version_compatible=settings.version_compatible,
        hardware_compatibility=settings.hardware_compatibility,
        profiles=request.profiles,
        remainder=_remainder(request),
        fused_attention=_fuses_attention(content, graph_file(exported)),
    )
    if gpu:
        return Artifact(platform=PLAN_PLATFORM, plan=plan, tools={"onnx": graph.tools["onnx"]})
    _write_stand_in(request, exported, folder)
    return graph.model_copy(update={"plan": plan})


def _remainder(request: ExportRequest) -> Literal["fp16", "fp32"] | None:
    if not request.model.is_quantized:
        return None
    return "fp16" if request.half_remainder else "fp32"


def _fuses_attention(plan: bytes, graph: Path) -> bool | None:
    """Reads the plan's own names of its kernels. TensorRT's inspector lists the same, but only on a GPU."""
    nodes = onnx.load(graph, load_external_data=False).graph.node
    return FUSED_ATTENTION in plan if any(node.op_type == "Softmax" for node in nodes) else None


def _write_stand_in(request: ExportRequest, exported: Path, folder: Path) -> None:
    """Writes the plan's graph, with checks of the sizes in place of the profiles, which only TensorRT applies."""
    source = graph_file(exported)
    link_files({name: path for name, path in files_under(exported).items() if path != source}, folder)
    model = onnx.load(source, load_external_data=False)
    enforce_sizes(model, request.contract)
    target = folder / source.relative_to(exported)
    target.parent.mkdir(exist_ok=True)
    onnx.save(model, target)
