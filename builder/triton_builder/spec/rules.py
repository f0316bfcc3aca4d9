"""Checks the rules that involve several parts of a spec."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from triton_builder.core.axes import dims_in, size_of
from triton_builder.core.contract import BATCH, Dim, corners, describe, fullest
from triton_builder.core.errors import suggest
from triton_builder.core.gpu import Gpu
from triton_builder.core.releases import Release
from triton_builder.spec.front import wrong_front, wrong_front_sizes
from triton_builder.spec.project import Project
from triton_builder.spec.references import Problem
from triton_builder.spec.schema import Ensemble, Model
from triton_builder.spec.state import wrong_state, wrong_state_sizes
from triton_builder.spec.tasks import wrong_task

MOST_EXAMPLE_BYTES = 2 * 2**30


class FormatRules(Protocol):
    """A format's checks of a model. Each problem is a pair of the model's key and a message."""

    def wrong_settings(self, model: Model, release: Release) -> Iterable[tuple[str, str]]: ...

    def wrong_sizes(self, model: Model, dims: dict[str, Dim]) -> Iterable[tuple[str, str]]:
        return ()


def wrong_sizes(project: Project, formats: Mapping[str, FormatRules]) -> Iterator[Problem]:
    for name in (*project.spec.models, *project.spec.ensembles):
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
                for check in (_misfits, wrong_state_sizes, wrong_front_sizes, formats[model.format].wrong_sizes):
                    yield from (((*place, key), problem) for key, problem in check(model, dims))


def _misfits(model: Model, dims: dict[str, Dim]) -> Iterator[tuple[str, str]]:
    for dim in [dim for dim in model.dims if dim not in dims]:
        yield "dims", f"no input uses '{dim}'; {suggest(dim, dims)}"
    smallest, largest = corners(dims)[0], fullest(dims)
    declared = [tensor for tensor in model.inputs.values() if not tensor.link]
    if (size := model.input_bytes(largest)) > MOST_EXAMPLE_BYTES:
        limit = f"the limit for one example is {MOST_EXAMPLE_BYTES // 2**30} GiB of memory"
        yield "inputs", f"at {describe(largest)} they take {size / 2**30:.3g} GiB, and {limit}"
    for dim in [dim for tensor in declared for bound in tensor.range or () for dim in dims_in(bound)]:
        if dim not in dims:
            yield "inputs", f"a range names '{dim}', which no shape has; {suggest(dim, dims)}"
    for axis in [axis for tensor in declared for axis in tensor.shape or ()]:
        if size_of(axis, smallest) < 0:
            yield "inputs", f"the axis '{axis}' is negative at {describe(smallest)}"
    if BATCH in dims and dims[BATCH].budget:
        yield "dims", f"a budget counts rows times a length, so it goes with that length and not with '{BATCH}'"
    if BATCH in dims and dims[BATCH].min == 0:
        yield "dims", f"Triton takes no empty batch, so '{BATCH}' starts at 1 or more"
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


def wrong_settings(project: Project, formats: Mapping[str, FormatRules]) -> Iterator[Problem]:
    release, stateful = project.release, [name for name, model in project.spec.models.items() if model.state]
    for name, model in project.spec.models.items():
        place = ("models", name)
        yield from (((*place, key), problem) for key, problem in formats[model.format].wrong_settings(model, release))
        yield from (((*place, key), problem) for key, problem in (*wrong_state(model), *wrong_front(model)))
        for callee in [callee for callee in model.calls if callee in stateful]:
            yield (*place, "calls"), f"{callee} has state, which only clients can use; call a model without it"
        gpus = (Gpu(name=gpu, compute_capability=capability) for gpu, capability in project.spec.gpus.items())
        for lack in filter(None, (gpu.why_lacks(model.precision) for gpu in gpus if model.format == "tensorrt")):
            yield (*place, "precision"), lack
        if model.batching.ragged and not model.has_own_code:
            yield (*place, "batching"), "'ragged' goes with format: python; for an exported model, set 'pad'"
        if (model.export_as or "").endswith((".py", ".yaml", ".yml")):
            yield (*place, "export_as"), "a model must not take the name of code or of a spec"
        if model.instances.kind == "cpu" and model.instances.gpus:
            yield (*place, "instances"), "kind 'cpu' does not go with a list of GPUs"
        if isinstance(model.outputs, list) and len(set(model.outputs)) < len(model.outputs):
            yield (*place, "outputs"), "each output needs a name of its own"
        for constant in [constant for constant in model.constants if constant in model.inputs]:
            yield (*place, "constants", constant), "this is an input already"
    for name, ensemble in project.spec.ensembles.items():
        if len(set(ensemble.steps)) < len(ensemble.steps):
            yield ("ensembles", name), "a model can be a step only once"
        for step in [step for step in ensemble.steps if step in stateful]:
            yield ("ensembles", name), f"{step} has state, so it cannot be a step; clients call it directly"
        steps = {step: project.spec.models[step] for step in ensemble.steps if step in project.spec.models}
        for fed_by in {producer for step in steps.values() for producer, _ in step.wires.values()} & steps.keys():
            if steps[fed_by].is_decoupled:
                yield ("ensembles", name), f"{fed_by} is decoupled, so it can only be a last step"
        yield from ((("ensembles", name, key), problem) for key, problem in _wrong_names(ensemble, steps))
    for name in project.spec.tasks:
        yield from ((("tasks", name), problem) for problem in wrong_task(project, name))


def _wrong_names(ensemble: Ensemble, steps: Mapping[str, Model]) -> Iterator[tuple[str, str]]:
    for step, tensor in ensemble.input_names:
        if step not in steps:
            yield "inputs", f"no step '{step}'; {suggest(step, steps)}"
        elif tensor not in steps[step].inputs:
            yield "inputs", f"{step} has no input '{tensor}'; {suggest(tensor, steps[step].inputs)}"
        elif steps[step].wires.get(tensor, ("",))[0] in steps:
            yield "inputs", f"{step}.{tensor} is fed by another step"
    if len(ensemble.input_names) < sum(map(len, ensemble.inputs.values())) or not all(ensemble.inputs.values()):
        yield "inputs", "each needs a STEP.INPUT that no other has"
    for step in [step for step, _ in ensemble.output_names if step not in steps]:
        yield "outputs", f"no step '{step}'; {suggest(step, steps)}"
    if len(ensemble.output_names) < len(ensemble.outputs):
        yield "outputs", "Triton gives a step's output only one name"
    for name in ensemble.inputs.keys() & ensemble.outputs.keys():
        yield "outputs", f"'{name}' is an input already"
