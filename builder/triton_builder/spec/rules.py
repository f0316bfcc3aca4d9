"""What must hold between the parts of a spec."""

import graphlib
import itertools
from collections.abc import Iterator

from triton_builder.contract import BATCH, Dim, Sizes, describe
from triton_builder.errors import suggest
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Model

Place = tuple[str | int, ...]
Problem = tuple[Place, str]


def find_problems(project: Project) -> list[Problem]:
    # Sizes can be worked out only once every name leads somewhere.
    problems = [*_wrong_names(project), *_wrong_shared_dims(project)] or list(_wrong_sizes(project))
    return [*problems, *_wrong_settings(project)]


def _wrong_names(project: Project) -> Iterator[Problem]:
    spec = project.spec
    for name, model in spec.models.items():
        if model.source not in spec.sources:
            yield ("models", name, "source"), f"no source '{model.source}'; {suggest(model.source, spec.sources)}"
        for tensor, declared in model.inputs.items():
            place = ("models", name, "inputs", tensor)
            for axis in declared.shape or ():
                if isinstance(axis, str) and axis not in (dims := spec.dims | model.dims):
                    yield (*place, "shape"), f"no dim '{axis}'; {suggest(axis, dims)}"
            if declared.link:
                producer, output = declared.link
                if producer not in spec.models:
                    yield (*place, "from"), f"no model '{producer}'; {suggest(producer, spec.models)}"
                elif (outputs := spec.models[producer].outputs) and output not in outputs:
                    yield (*place, "from"), f"{producer} has no output '{output}'; {suggest(output, outputs)}"
    for name, ensemble in spec.ensembles.items():
        if name in spec.models:
            yield ("ensembles", name), "a model has this name already"
        if len(set(ensemble.steps)) < len(ensemble.steps):
            yield ("ensembles", name), "a model can be a step only once"
        for step in ensemble.steps:
            if step not in spec.models:
                yield ("ensembles", name), f"no model '{step}'; {suggest(step, spec.models)}"


def _wrong_shared_dims(project: Project) -> Iterator[Problem]:
    for name, dim in project.spec.dims.items():
        try:
            dim.resolve()
        except ValueError as error:
            yield ("dims", name), str(error)


def _wrong_sizes(project: Project) -> Iterator[Problem]:
    for name in project.names:
        model = project.spec.models.get(name)
        place = ("models" if model else "ensembles", name)
        try:
            dims = project.dims(name)
        except graphlib.CycleError as cycle:
            yield place, f"the 'from' links form a circle: {' -> '.join(cycle.args[1])}"
        except ValueError as error:
            yield (*place, "dims") if model else place, str(error)
        else:
            if model:
                yield from (((*place, key), problem) for key, problem in _misfits(project, name, model, dims))


def _misfits(project: Project, name: str, model: Model, dims: dict[str, Dim]) -> Iterator[tuple[str, str]]:
    for dim in [dim for dim in model.dims if dim not in dims]:
        yield "dims", f"no input uses '{dim}'; {suggest(dim, dims)}"
    if (batch := dims.get(BATCH)) and model.batching.enabled:
        if batch.step != 1:
            yield "dims", "Triton forms batches of any size, so 'batch' takes no step unless batching is false"
        if too_large := [size for size in model.batching.preferred_sizes if size > batch.max]:
            yield "batching", f"preferred size {too_large[0]} is above the largest batch, {batch.max}"
    try:
        _check_profiles(dims, project.profiles(name))
    except ValueError as error:
        yield "profiles", str(error)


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
    for point in itertools.product(*starts):
        sizes = dict(zip(dims, point, strict=True))
        if not any(all(size in part[name].sizes for name, size in sizes.items()) for part in profiles):
            return sizes
    return None


def _wrong_settings(project: Project) -> Iterator[Problem]:
    release = project.release
    for name, model in project.spec.models.items():
        place = ("models", name)
        if model.format != "torchscript" and model.opset > release.onnx_opset:
            yield (*place, "opset"), f"Triton {release.tag} loads opsets up to {release.onnx_opset}"
        if model.instances.kind == "cpu" and (model.format == "tensorrt" or model.instances.gpus):
            yield (*place, "instances"), "kind 'cpu' goes with neither a TensorRT plan nor a list of GPUs"
        if isinstance(model.outputs, list) and len(set(model.outputs)) < len(model.outputs):
            yield (*place, "outputs"), "each output needs a name of its own"
        for constant in [constant for constant in model.constants if constant in model.inputs]:
            yield (*place, "constants", constant), "this is an input already"
