"""What must hold between the parts of a spec."""

import graphlib
import itertools
import math
import posixpath
import re
from collections.abc import Iterator

from triton_builder.core.contract import BATCH, Dim, Sizes, corners, describe
from triton_builder.core.errors import suggest
from triton_builder.spec.project import Project
from triton_builder.spec.references import Problem
from triton_builder.spec.schema import Model

MOST_EXAMPLE_BYTES = 2 * 2**30
MOST_PROFILE_CELLS = 100_000
PYTHON_KEYS = {"code", "files", "calls", "requirements"}
EXPORT_KEYS = {"precision", "keep_fp32", "prepare", "batch_axis", "export_as", "threads"}
MODULE_KEYS = {"module", "method", "constants"}


def wrong_sizes(project: Project) -> Iterator[Problem]:
    for name in project.names:
        model = project.spec.models.get(name)
        place = ("models" if model else "ensembles", name)
        try:
            project.involved(name)
            project.chain(name)
            dims = project.dims(name)
        except graphlib.CycleError as cycle:
            yield place, f"the 'from' links and 'calls' form a circle: {' -> '.join(cycle.args[1])}"
        except ValueError as error:
            yield (*place, "dims") if model else place, str(error)
        else:
            if model:
                yield from (((*place, key), problem) for key, problem in _misfits(project, name, model, dims))


def _misfits(project: Project, name: str, model: Model, dims: dict[str, Dim]) -> Iterator[tuple[str, str]]:
    for dim in [dim for dim in model.dims if dim not in dims]:
        yield "dims", f"no input uses '{dim}'; {suggest(dim, dims)}"
    largest = corners(dims)[2]
    declared = [tensor for tensor in model.inputs.values() if not tensor.link]
    if (
        size := sum(math.prod(tensor.shape_at(largest)) * _bytes(tensor.served_dtype) for tensor in declared)
    ) > MOST_EXAMPLE_BYTES:
        limit = f"the limit for one example is {MOST_EXAMPLE_BYTES // 2**30} GiB of memory"
        yield "inputs", f"at {describe(largest)} they take {size / 2**30:.3g} GiB, and {limit}"
    for bound in [bound for tensor in declared for bound in tensor.range or () if isinstance(bound, str)]:
        if bound not in dims:
            yield "inputs", f"a range names '{bound}', which no shape has; {suggest(bound, dims)}"
    for tensor, axis in model.batch_axis.items():
        if (
            tensor in model.inputs
            and (shape := model.inputs[tensor].shape) is not None
            and shape[axis : axis + 1] != [BATCH]
        ):
            yield "batch_axis", f"axis {axis} of '{tensor}', {shape}, is not '{BATCH}'"
    if (batch := dims.get(BATCH)) and model.batching.enabled:
        if batch.step != 1:
            yield "dims", "Triton forms batches of any size, so 'batch' takes no step unless batching is false"
        if too_large := [size for size in model.batching.preferred_sizes if size > batch.max]:
            yield "batching", f"preferred size {too_large[0]} is above the largest batch, {batch.max}"
    try:
        _check_profiles(dims, project.profiles(name))
    except ValueError as error:
        yield "profiles", str(error)


def _bytes(dtype: str) -> int:
    return int(re.sub(r"\D", "", dtype) or 8) // 8


def _check_profiles(dims: dict[str, Dim], profiles: list[dict[str, Dim]]) -> None:
    for profile in profiles:
        for name, part in profile.items():
            if name not in dims:
                raise ValueError(f"no input uses '{name}'; {suggest(name, dims)}")
            if part.step != dims[name].step or part.min not in dims[name].sizes or part.max > dims[name].max:
                raise ValueError(f"{name} from {part.min} to {part.max} is not a part of the model's sizes")
    if gap := _uncovered(dims, profiles):
        raise ValueError(f"no profile covers {describe(gap)}, so Triton would refuse such a request")


def _uncovered(dims: dict[str, Dim], profiles: list[dict[str, Dim]]) -> Sizes | None:
    # Along each dim, a gap starts at the very beginning or right after a profile's end.
    starts = [
        sorted({dim.min} | {part[name].max + dim.step for part in profiles if part[name].max < dim.max})
        for name, dim in dims.items()
    ]
    if math.prod(map(len, starts)) > MOST_PROFILE_CELLS:
        raise ValueError(f"they cut the dims into more than {MOST_PROFILE_CELLS} parts")
    for point in itertools.product(*starts):
        sizes = dict(zip(dims, point, strict=True))
        if not any(all(size in part[name].sizes for name, size in sizes.items()) for part in profiles):
            return sizes
    return None


def wrong_settings(project: Project) -> Iterator[Problem]:
    release = project.release
    for name, model in project.spec.models.items():
        place = ("models", name)
        yield from (((*place, key), problem) for key, problem in _wrong_for_format(model))
        if model.format in ("onnx", "tensorrt") and model.opset > release.onnx_opset:
            yield (*place, "opset"), f"Triton {release.tag} loads opsets up to {release.onnx_opset}"
        if (model.export_as or "").endswith((".py", ".yaml", ".yml")):
            yield (*place, "export_as"), "a model must not take the name of code or of a spec"
        if model.precision == "int8" and model.format != "onnx":
            yield (*place, "precision"), "int8 goes with format: onnx"
        if model.instances.kind == "cpu" and (model.format == "tensorrt" or model.instances.gpus):
            yield (*place, "instances"), "kind 'cpu' goes with neither a TensorRT plan nor a list of GPUs"
        if isinstance(model.outputs, list) and len(set(model.outputs)) < len(model.outputs):
            yield (*place, "outputs"), "each output needs a name of its own"
        for constant in [constant for constant in model.constants if constant in model.inputs]:
            yield (*place, "constants", constant), "this is an input already"
    for name, ensemble in project.spec.ensembles.items():
        if len(set(ensemble.steps)) < len(ensemble.steps):
            yield ("ensembles", name), "a model can be a step only once"


def _wrong_for_format(model: Model) -> Iterator[tuple[str, str]]:
    dtypes = {name: tensor.dtype for name, tensor in model.inputs.items()}
    dtypes |= {name: output.dtype for name, output in model.declared_outputs.items()}
    strings = [name for name, dtype in dtypes.items() if dtype == "string"]
    if model.format != "python":
        if model.source is None:
            yield "source", "this is required"
        for key in sorted(model.model_fields_set & PYTHON_KEYS):
            yield key, "this goes with format: python"
        if model.declared_outputs:
            yield "outputs", "their dtypes are discovered; give names, or a mapping from name to index or key"
        elif strings:
            yield "inputs", f"'{strings[0]}' is a string, which only format: python takes"
        return
    if model.code is None:
        yield "code", "a Python model needs its file or folder"
    if not model.outputs or len(model.declared_outputs) < len(model.outputs):
        yield "outputs", "a Python model declares each output's dtype, as in {text: {dtype: string}}"
    if model.source and strings:
        yield "source", f"a module cannot take or give '{strings[0]}', a string; remove the source"
    for key in sorted(model.model_fields_set & (EXPORT_KEYS if model.source else EXPORT_KEYS | MODULE_KEYS)):
        yield key, "a Python model is not exported" if key in EXPORT_KEYS else "this needs a source"
    for name, tensor in model.inputs.items():
        if tensor.dtype == "string" and not (tensor.values or model.examples):
            yield "inputs", f"'{name}' is a string, so it needs 'values', or the model 'examples'"
    if options := [line for line in model.requirements if line.lstrip().startswith("-")]:
        yield "requirements", f"'{options[0]}' is an option of pip, not a package"
    if len({posixpath.basename(file) for file in model.files}) < len(model.files):
        yield "files", "two have the same name"
