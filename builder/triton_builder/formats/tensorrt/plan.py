"""TensorRT plans. Without a GPU the plan's ONNX graph is served, and TensorRT-RTX proves that it compiles."""

import dataclasses
import functools
import importlib
import logging
import tempfile
from pathlib import Path
from typing import Any

import onnx

from triton_builder.core.errors import MachineError
from triton_builder.core.evidence import Level, Plan
from triton_builder.formats.base import Artifact, Job, Route
from triton_builder.formats.onnx import export as onnx_graph
from triton_builder.formats.onnx.runner import choose_providers
from triton_builder.formats.tensorrt.builder import compile_plan
from triton_builder.formats.tensorrt.runner import load_plan
from triton_builder.system.digests import digest_of

log = logging.getLogger(__name__)


def routes(job: Job) -> dict[str, Route]:
    if job.gpu:
        trt = _library(
            "tensorrt", "Install the version that the server has: pip install '.[tensorrt]' tensorrt==VERSION."
        )
        build = _checked_plan
    else:
        choose_providers(job.model.precision, None)
        trt = _library(
            "tensorrt_rtx", "It exists for Linux: pip install tensorrt-rtx-cu13. Elsewhere use format: onnx."
        )
        build = _checked_graph_with_plan
    return {
        name: functools.partial(build, exporter=exporter, trt=trt)
        for name, exporter in onnx_graph.exporters(job).items()
    }


def _checked_plan(job: Job, exporter: onnx_graph.Exporter, trt: Any) -> Artifact:
    exported = Path(tempfile.mkdtemp(dir=job.scratch))
    onnx_graph.write_graph(job, exporter, exported)
    plan = _compile(job, trt, onnx_graph.graph_file(exported), "plan", "checked")
    checks = job.check(load_plan(trt, job.folder / plan.file, job.contract, job.profiles))
    checks = [check.model_copy(update={"gpu_type": plan.gpu_type}) for check in checks]
    return Artifact("tensorrt_plan", checks, plan, {"onnx": onnx.__version__})


def _checked_graph_with_plan(job: Job, exporter: onnx_graph.Exporter, trt: Any) -> Artifact:
    artifact = onnx_graph.checked_graph(job, exporter)
    plan = _compile(job, trt, onnx_graph.graph_file(job.folder), "rtx.plan", "compiled")
    return dataclasses.replace(artifact, plan=plan)


def _compile(job: Job, trt: Any, graph: Path, suffix: str, level: Level) -> Plan:
    architecture = f"sm{job.gpu_type.compute_capability.replace('.', '')}" if job.gpu_type else ""
    file = ".".join(filter(None, ["model", architecture, suffix]))
    log.info("%s: compiling %s with %s %s", job.name, file, trt.__name__, trt.__version__)
    timings = job.cache / "timings" / digest_of([trt.__name__, trt.__version__, job.gpu])[:32]
    settings = job.model.tensorrt
    if not job.gpu:
        # These say where a plan may be loaded. This one is never loaded, and TensorRT-RTX has neither.
        settings = settings.model_copy(update={"version_compatible": False, "hardware_compatibility": "none"})
    # TensorRT builds for the GPU at hand. TensorRT-RTX can be told one, or else takes all that it supports.
    is_told = architecture not in ("", "sm75") and not job.gpu  # on Turing it lacks operations that TensorRT has
    rtx_target = getattr(trt.ComputeCapability, architecture.upper(), None) if is_told else None
    plan = compile_plan(trt, graph, job.profiles, settings, tf32=job.model.tf32, timings=timings, rtx_target=rtx_target)
    (job.folder / file).write_bytes(plan)
    return Plan(
        file=file,
        library=trt.__name__,
        library_version=trt.__version__,
        level=level,
        gpu_type=job.gpu_type.name if job.gpu_type else None,
        gpu=job.gpu,
        version_compatible=settings.version_compatible,
        hardware_compatibility=settings.hardware_compatibility,
        profiles=job.profiles,
    )


def _library(name: str, fix: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise MachineError(
            f"format tensorrt needs {name} for this target, which does not import: {error}", fix
        ) from error
