"""Compiles an ONNX graph, using only calls that TensorRT 10, TensorRT 11 and TensorRT-RTX share."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triton_builder.core.contract import Profile
from triton_builder.core.errors import CheckError
from triton_builder.sources.eager.device import release_gpu_memory
from triton_builder.spec.schema import TensorRT
from triton_builder.system.files import write_atomically

log = logging.getLogger(__name__)

NO_GPU = "CUDA driver version is insufficient"  # TensorRT-RTX says so as an error, and carries on
RTX_LIMIT = (
    " The limit may be TensorRT-RTX's alone, which stands in where there is no GPU: the full TensorRT also takes"
    " NonZero, NonMaxSuppression and ScatterElements with a reduction. Build on a GPU to find out."
)


@functools.cache
def logger_of(trt: Any) -> Any:
    """Returns the one logger of the process. TensorRT reports errors only there, and keeps the first one it gets."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.warnings: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING) and NO_GPU not in message:
                (self.warnings if severity == trt.ILogger.Severity.WARNING else self.errors).append(message)
                log.debug("%s", message)

        def reset(self) -> None:
            self.errors, self.warnings = [], []

        def reason(self) -> str:
            return "\n".join(dict.fromkeys(self.errors[-3:])) or "it gave no reason"

    logger = Logger()
    trt.init_libnvinfer_plugins(logger, "")  # as Triton does; the parser needs them for RoiAlign and others
    return logger


def compile_plan(
    trt: Any,
    graph: Path,
    profiles: Sequence[Profile],
    settings: TensorRT,
    *,
    tf32: bool,
    timings: Path,
    rtx_target: Any = None,
) -> bytes:
    logger = logger_of(trt)
    logger.reset()
    release_gpu_memory()
    builder = trt.Builder(logger)
    # Strong typing takes each layer's precision from the graph. It is the only mode from TensorRT 11 on.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    caveat = RTX_LIMIT if trt.__name__ == "tensorrt_rtx" else ""
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        errors = [_describe(parser.get_error(index)) for index in range(parser.num_errors)]
        raise CheckError(
            f"TensorRT cannot parse the graph: {errors[0] if errors else logger.reason()}",
            f"Rewrite that operation, try another opset, or use format: onnx.{caveat}",
        )
    config = configure(trt, builder, settings, tf32=tf32)
    if rtx_target is not None:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(rtx_target, 0):
            raise CheckError(f"TensorRT-RTX will not build for {rtx_target}: {logger.reason()}")
    for profile in profiles:
        config.add_optimization_profile(_optimization_profile(builder, network, profile))
    if settings.timing_cache:
        _attach_timings(config, timings)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise CheckError(f"TensorRT could not build the plan: {logger.reason()}", caveat.strip())
    # TensorRT only warns when the graph cannot reach a profile's end, and the plan then fails on those requests.
    if unreachable := [warning for warning in logger.warnings if "not self-consistent" in warning]:
        raise CheckError(f"the graph does not hold over the whole profile: {unreachable[0]}", "Narrow the dims.")
    if settings.timing_cache and (cache := config.get_timing_cache()) and (learnt := cache.serialize()):
        write_atomically(timings, bytes(learnt))
    return bytes(plan)


def _describe(error: Any) -> str:
    """The description alone may be only the text of an assertion."""
    return f"{error.node_operator()}: {error.desc()}" if error.node_operator() else str(error.desc())


def configure(trt: Any, builder: Any, settings: TensorRT, *, tf32: bool) -> Any:
    config = builder.create_builder_config()
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(settings.workspace))
    if settings.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if settings.hardware_compatibility != "none":
        level = getattr(trt.HardwareCompatibilityLevel, settings.hardware_compatibility.upper(), None)
        if level is not None:
            config.hardware_compatibility_level = level
        # A library that does not support a level may ignore it.
        if level is None or int(config.hardware_compatibility_level) != int(level):
            raise CheckError(f"{trt.__name__} {trt.__version__} has no level '{settings.hardware_compatibility}'")
    return config


def _optimization_profile(builder: Any, network: Any, shapes: Profile) -> Any:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    # TensorRT itself accepts a profile for an input that does not exist.
    if (names := sorted(tensor.name for tensor in inputs)) != sorted(shapes):
        raise CheckError(f"the graph's inputs are {names}, but the profile's are {sorted(shapes)}")
    profile = builder.create_optimization_profile()
    for tensor in inputs:
        if tensor.is_shape_tensor:
            raise CheckError(
                f"the values of input '{tensor.name}' decide a shape, and a plan's profile holds only sizes",
                "Take that size from an axis of an input, or use format: onnx.",
            )
        if -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *shapes[tensor.name])
    return profile


def _attach_timings(config: Any, timings: Path) -> None:
    for content in (timings.read_bytes() if timings.exists() else b"", b""):  # start afresh if TensorRT refuses it
        if (cache := config.create_timing_cache(content)) and config.set_timing_cache(cache, False):
            return
