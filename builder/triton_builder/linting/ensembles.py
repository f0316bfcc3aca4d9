"""Compares an ensemble with its steps."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.errors import suggest
from triton_builder.linting.findings import NotExamined, Problem, Result
from triton_builder.linting.tensors import fit, model_dims
from triton_builder.serving.hand_written.folder import ModelFolder, data_type

FORBIDDEN = ("backend", "instance_group", "optimization", "model_warmup", "dynamic_batching", "sequence_batching")


@dataclass(frozen=True)
class _End:
    """One of the tensors that a name of the ensemble joins."""

    what: str
    dtype: str
    dims: list[int]
    batches: bool
    near: tuple[str, ...]

    @property
    def shape(self) -> list[int]:
        return [-1, *self.dims] if self.batches else self.dims


def results(folder: ModelFolder, folders: Mapping[str, ModelFolder], unread: Collection[str]) -> Iterator[Result]:
    config = folder.config
    for field in [field.name for field, _ in config.ListFields() if field.name in FORBIDDEN]:
        yield Problem("ensemble", f"an ensemble may not have '{field}'", "Set it in the steps' configs.", (field,))
    if not config.ensemble_scheduling.step:
        yield Problem("ensemble", "it has no steps", "List them under ensemble_scheduling.", ("platform",))
        return
    yield from _wiring(config)
    ends: dict[str, list[_End]] = {}
    for side, tensors in (("input", config.input), ("output", config.output)):
        for tensor in tensors:
            dims = model_dims(tensor)
            end = _End(
                f"the ensemble's {side}", data_type(tensor), dims, config.max_batch_size > 0, (side, tensor.name)
            )
            ends.setdefault(tensor.name, []).append(end)
    for step in config.ensemble_scheduling.step:
        name, near = step.model_name, ("ensemble_scheduling", step.model_name)
        if name in unread:
            yield NotExamined(f"its step {name}, which cannot be read")
        elif name not in folders:
            yield Problem(
                "step", f"its step '{name}' is not in the repository", f"Add it; {suggest(name, folders)}", near
            )
        else:
            yield from _step(config, step, folders[name], ends)
    yield from _mismatches(ends)


def _wiring(config: pb.ModelConfig) -> Iterator[Problem]:
    steps = config.ensemble_scheduling.step
    inputs, outputs = ([tensor.name for tensor in side] for side in (config.input, config.output))
    produced = [*inputs, *(name for step in steps for name in step.output_map.values())]
    consumed = [*outputs, *(name for step in steps for name in step.input_map.values())]
    for name in dict.fromkeys([*produced, *consumed]):
        near = ("ensemble_scheduling", name) if name not in (*inputs, *outputs) else (name,)
        if produced.count(name) > 1:
            yield Problem("wiring", f"the tensor '{name}' has more than one source", "Rename one of them.", near)
        elif name not in produced:
            yield Problem("wiring", f"nothing produces the tensor '{name}'", f"Map it; {suggest(name, produced)}", near)
        elif name not in consumed:
            yield Problem("wiring", f"nothing uses the tensor '{name}'", "Remove it, or make it an output.", near)
    ready, waiting = {*inputs, *(set(consumed) - set(produced))}, list(steps)
    while runnable := [step for step in waiting if set(step.input_map.values()) <= ready]:
        ready.update(name for step in runnable for name in step.output_map.values())
        waiting = [step for step in waiting if step not in runnable]
    if waiting:
        problem = f"the steps {', '.join(step.model_name for step in waiting)} wait for each other's outputs"
        yield Problem("wiring", problem, "Remove the circle.", ("ensemble_scheduling", waiting[0].model_name))


def _step(
    ensemble: pb.ModelConfig, step: pb.ModelEnsembling.Step, folder: ModelFolder, ends: dict[str, list[_End]]
) -> Iterator[Result]:
    """It adds the step's tensors to `ends`."""
    name, config, near = step.model_name, folder.config, ("ensemble_scheduling", step.model_name)
    if step.model_version != -1 and step.model_version not in folder.served_versions and folder.versions:
        problem = f"it needs version {step.model_version} of {name}, which is not served"
        yield Problem("step", problem, "Write model_version: -1 for the newest.", (*near, "model_version"))
    if 0 < config.max_batch_size < ensemble.max_batch_size:
        problem = (
            f"its max_batch_size is {ensemble.max_batch_size}, and that of its step {name} only {config.max_batch_size}"
        )
        yield Problem("batch", problem, "Lower this one, or raise the step's.", ("max_batch_size",))
    if not (config.input and config.output):
        yield NotExamined(f"the tensors of its step {name}, which Triton fills in")
        return
    for tensor in config.input:
        if tensor.name not in step.input_map and not tensor.optional:
            yield Problem("step", f"the input '{tensor.name}' of {name} is not mapped", "Add it to input_map.", near)
    for side, tensors, mapping in (("input", config.input, step.input_map), ("output", config.output, step.output_map)):
        own = {tensor.name: tensor for tensor in tensors}
        for key, outer in sorted(mapping.items()):
            if key not in own:
                yield Problem(
                    "step", f"{name} has no {side} '{key}'", f"Correct the key; {suggest(key, own)}", (*near, key)
                )
                continue
            what, batches = f"the {side} '{key}' of {name}", config.max_batch_size > 0
            ends.setdefault(outer, []).append(
                _End(what, data_type(own[key]), list(own[key].dims), batches, (*near, key))
            )


def _mismatches(ends: Mapping[str, Sequence[_End]]) -> Iterator[Problem]:
    for name, (first, *others) in ends.items():
        for other in others:
            if first.dtype != other.dtype:
                problem = f"the tensor '{name}' is {first.dtype} as {first.what}, and {other.dtype} as {other.what}"
                yield Problem("dtype", problem, "An ensemble converts nothing, so make them the same.", other.near)
            if not (fit(first.dims, other.dims) or fit(first.shape, other.shape)):
                problem = f"the tensor '{name}' is {first.shape} as {first.what}, and {other.shape} as {other.what}"
                yield Problem(
                    "shape", problem, "Make them fit. The ensemble's own tensors need no reshape.", other.near
                )
