"""Triton's rules for folders, and for the files that a config names."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.contract import item_size
from triton_builder.linting.findings import Problem, Result
from triton_builder.serving.hand_written.folder import (
    BACKENDS,
    CONFIG,
    ENSEMBLE,
    FILES,
    PLAN,
    PYTHON,
    ModelFolder,
    data_type,
)

KNOWN_PLATFORMS = r"tensorrt_plan|onnxruntime_onnx|pytorch_libtorch|torch_\w+|tensorflow_\w+|ensemble"


def stray(path: Path) -> Problem | None:
    """Triton takes everything at the root that is not a file for a model, and exits if one does not load."""
    if not path.exists():
        return Problem("stray", "it is a link to nothing, so Triton will not start", "Remove it.", file=path)
    if not (path / CONFIG).exists() and not any(
        entry.name[0].isdecimal() for entry in path.iterdir() if entry.is_dir()
    ):
        problem = (
            f"it has no {CONFIG} and no version folder, and Triton does not start beside a folder that is no model"
        )
        return Problem("stray", problem, "Move it out of the repository.", file=path)
    return None


def results(folder: ModelFolder) -> Iterator[Result]:
    yield from _identity(folder)
    yield from _versions(folder)
    for output in folder.config.output:
        if output.label_filename:
            yield from _missing(folder, output.label_filename, near=("output", output.label_filename))
    for sample in folder.config.model_warmup:
        for name, entry in sample.inputs.items():
            if entry.input_data_file:
                yield from _data_file(folder, f"warmup/{entry.input_data_file}", entry, ("model_warmup", name))
    for state in folder.config.sequence_batching.state:
        for initial in [initial for initial in state.initial_state if initial.data_file]:
            yield from _missing(folder, f"initial_state/{initial.data_file}", near=("initial_state", initial.data_file))


def _identity(folder: ModelFolder) -> Iterator[Problem]:
    config = folder.config
    if config.name and config.name != folder.name:
        problem = f"its name is '{config.name}', and its folder's is '{folder.name}'"
        yield Problem("name", problem, "Make them the same, or leave the name out.", ("name",))
    if config.platform and not config.backend and not re.fullmatch(KNOWN_PLATFORMS, config.platform):
        fix = f"Write one of {', '.join(kind for kind in FILES if kind != PYTHON)}, or name a back end with 'backend'."
        yield Problem("platform", f"Triton has no platform '{config.platform}'", fix, ("platform",))
    elif config.platform and config.backend in set(BACKENDS.values()) - {PYTHON}:
        if BACKENDS.get(config.platform) != config.backend and config.platform != ENSEMBLE:
            problem = f"the platform '{config.platform}' does not go with the back end '{config.backend}'"
            yield Problem("platform", problem, "Keep one of the two.", ("platform",))
    elif not folder.platform and folder.versions and "." not in folder.name and not any(folder.path.glob("*/model.*")):
        problem = "it names no platform or back end, and has no model file that Triton would know by its name"
        yield Problem("platform", problem, f"Set 'backend' in {CONFIG}.", file=folder.path)


def _versions(folder: ModelFolder) -> Iterator[Problem]:
    for path in sorted(folder.path.iterdir()):
        if path.is_dir() and (number := re.match(r"[1-9]\d*(?=\D)", path.name)):
            problem = f"Triton reads this folder as version {number[0]}"
            yield Problem("version", problem, "Move it away, or begin its name with a letter.", file=path)
    if not folder.versions:
        fix = "Put the model's file into a folder named 1."
        if folder.platform == ENSEMBLE:
            fix = "An ensemble needs one too. Create 1/.keep, since git and object stores drop an empty folder."
        yield Problem("version", "it has no version folder, such as 1", fix, file=folder.path)
        return
    for absent in sorted(set(folder.config.version_policy.specific.versions) - set(folder.versions)):
        problem = f"version_policy names version {absent}, which has no folder"
        yield Problem("version", problem, "Name a version that is there.", ("version_policy",))
    has_one_for_each_gpu = folder.platform == PLAN and folder.config.cc_model_filenames
    for version in folder.served_versions if folder.platform in FILES else ():
        if not (file := folder.model_file(version)).exists() and not has_one_for_each_gpu:
            fix = "Put it there, or name yours with default_model_filename."
            yield Problem("missing", "this file is missing", fix, file=file)
        for name in folder.config.cc_model_filenames.values():
            yield from _missing(folder, f"{version}/{name}", near=("cc_model_filenames", name))


def _missing(folder: ModelFolder, file: str, near: tuple[str, ...]) -> Iterator[Problem]:
    if not (folder.path / file).is_file():
        yield Problem("missing", f"it names {folder.name}/{file}, which is missing", "Put the file there.", near)


def _data_file(folder: ModelFolder, file: str, entry: pb.ModelWarmup.Input, near: tuple[str, ...]) -> Iterator[Problem]:
    yield from _missing(folder, file, near)
    if (folder.path / file).is_file() and entry.data_type != pb.TYPE_STRING:
        needed, size = math.prod(entry.dims) * item_size(data_type(entry)), (folder.path / file).stat().st_size
        if size < needed:
            problem = f"{file} has {size} bytes, and one row of {list(entry.dims)} has {needed}"
            yield Problem("warmup", problem, "Write one whole row into it.", near)
