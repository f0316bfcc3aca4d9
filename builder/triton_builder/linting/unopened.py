"""The rules for plans and AOTInductor packages, whose files only the machine that serves them can load."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.releases import Release
from triton_builder.linting.findings import NotExamined, Problem, Result
from triton_builder.linting.tensors import optional_inputs
from triton_builder.serving.hand_written.folder import ModelFolder, data_type

PLAN_TYPES = ("BOOL", "UINT8", "INT8", "INT32", "INT64", "FP16", "BF16", "FP32")
FIRST_RELEASE_WITH_AOTI, FIRST_RELEASE_BATCHING_AOTI = "26.03", "26.07"
FIRST_RELEASE_WITH_AOTI_PATHS = "26.05"
SMALLEST_PLAN = 1024  # a Git LFS pointer is smaller


def plan_results(folder: ModelFolder, file: Path) -> Iterator[Result]:
    config = folder.config
    if file.stat().st_size < SMALLEST_PLAN:
        problem = f"it has only {file.stat().st_size} bytes, so it is no plan"
        yield Problem("file", problem, "Copy it again. If it is in Git LFS, pull it.", file=file)
    for group in config.instance_group:
        if group.kind in (group.KIND_CPU, group.KIND_MODEL):
            yield Problem("instances", "a plan runs only on a GPU", "Make it KIND_GPU.", ("instance_group", "kind"))
        if not all(profile.isdecimal() for profile in group.profile):
            yield Problem("instances", "a profile is not a number", 'Write its index, as in "0".', ("profile",))
    for key in config.cc_model_filenames:
        if not re.fullmatch(r"\d+\.\d", key):
            problem = f"no GPU has the compute capability '{key}', so this plan is never chosen"
            yield Problem("file", problem, 'Write it as "9.0".', ("cc_model_filenames", key))
    for tensor in (*config.input, *config.output):
        if data_type(tensor).removeprefix("TYPE_") not in PLAN_TYPES:
            problem = f"'{tensor.name}' is {data_type(tensor)}, which a plan cannot have"
            yield Problem("dtype", problem, f"Use one of {', '.join(PLAN_TYPES)}.", (tensor.name,))
        if tensor.is_shape_tensor and (len(tensor.dims) > 1 or data_type(tensor) not in ("TYPE_INT32", "TYPE_INT64")):
            problem = f"the shape tensor '{tensor.name}' must be one axis of INT32 or INT64"
            yield Problem("shape", problem, "Correct it.", (tensor.name,))
    if (
        config.optimization.cuda.graphs
        and config.input
        and not config.max_batch_size
        and not config.optimization.cuda.graph_spec
    ):
        yield Problem("batch", "CUDA graphs are never used with max_batch_size: 0", "Remove them.", ("graphs",))
    yield from optional_inputs(config)
    yield NotExamined("the plan's own tensors and profiles, which only the GPU and the TensorRT that built it can read")


def aoti_results(folder: ModelFolder, file: Path, release: Release) -> Iterator[Result]:
    config = folder.config
    if not zipfile.is_zipfile(file):
        yield Problem("file", "it is cut short, or not an AOTInductor package", "Copy it again.", file=file)
    if release.tag < FIRST_RELEASE_WITH_AOTI:
        problem = f"Triton {release.tag} has no platform torch_aoti"
        yield Problem("platform", problem, f"Use {FIRST_RELEASE_WITH_AOTI} or later.", ("platform",))
    elif config.max_batch_size and release.tag < FIRST_RELEASE_BATCHING_AOTI:
        problem = f"Triton {release.tag} does not split a merged batch's outputs, so clients get each other's rows"
        yield Problem(
            "batch", problem, f"Set it to 0, or use {FIRST_RELEASE_BATCHING_AOTI} or later.", ("max_batch_size",)
        )
    for tensor in (*config.input, *config.output):
        if data_type(tensor) in ("TYPE_BF16", "TYPE_STRING"):
            problem = f"'{tensor.name}' is {data_type(tensor)}, which this back end lacks"
            yield Problem("dtype", problem, "Convert it inside the model, or in one before it.", (tensor.name,))
    yield from _aoti_names(config, release)
    yield from optional_inputs(config)
    yield NotExamined("the package, which is compiled code")


def _aoti_names(config: pb.ModelConfig, release: Release) -> Iterator[Problem]:
    for side, tensors, roots in (("input", config.input, "ARGS|KWARGS"), ("output", config.output, "RESULT")):
        for tensor in tensors:
            is_indexed = re.fullmatch(rf"{side.upper()}__\d+", tensor.name)
            is_path = re.fullmatch(rf"({roots})(\[.+\])?", tensor.name)
            if not (is_indexed or (is_path and release.tag >= FIRST_RELEASE_WITH_AOTI_PATHS)):
                problem = f"Triton {release.tag} cannot bind the name '{tensor.name}' to an {side} of a package"
                yield Problem("binding", problem, f"Write {side.upper()}__0, and so on.", (side, tensor.name))
