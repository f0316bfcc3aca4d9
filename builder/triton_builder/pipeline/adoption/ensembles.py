"""Drafts a hand-written ensemble. In a spec its wires are the `from` links of its steps' inputs."""

from triton_builder.core.errors import InputError
from triton_builder.pipeline.adoption.settings import passed_on
from triton_builder.serving.hand_written.folder import ModelFolder
from triton_builder.sources.drafting.draft import Block, Draft


def add_ensemble(draft: Draft, folder: ModelFolder) -> None:
    config = folder.config
    steps = config.ensemble_scheduling.step
    names = [step.model_name for step in steps]
    if lacking := [name for name in names if name not in draft.models]:
        raise InputError(f"its step {lacking[0]} is not a model of this spec")
    if len(set(names)) < len(names):
        raise InputError("it has a model as a step twice")
    for step in steps:
        if step.model_version not in (-1, kept := draft.models[step.model_name].get("version", 1)):
            raise InputError(f"it calls version {step.model_version} of {step.model_name}, and the spec has {kept}")
    sources = {outer: f"{step.model_name}.{own}" for step in steps for own, outer in step.output_map.items()}
    inputs: dict[str, list[str]] = {tensor.name: [] for tensor in config.input}
    wires = {}
    for step in steps:
        for own, outer in step.input_map.items():
            if own not in draft.models[step.model_name]["inputs"] or not (outer in sources or outer in inputs):
                raise InputError(f"the input '{own}' of its step {step.model_name} is wired wrongly")
            wires[step.model_name, own] = sources.get(outer)
            if outer in inputs:
                inputs[outer].append(f"{step.model_name}.{own}")
    if unproduced := [tensor.name for tensor in config.output if tensor.name not in sources]:
        raise InputError(f"no step produces its output '{unproduced[0]}'")
    _link(draft, wires, names)
    ensemble = Block(
        steps=names,
        inputs={name: targets if targets[1:] else targets[0] for name, targets in inputs.items() if targets},
        outputs={tensor.name: sources[tensor.name] for tensor in config.output},
    )
    if (version := max(folder.served_versions, default=1)) != 1:
        ensemble["version"] = version
    if rest := passed_on(config):
        ensemble["config"] = rest
    draft.ensembles[folder.name] = ensemble


def _link(draft: Draft, wires: dict[tuple[str, str], str | None], steps: list[str]) -> None:
    """An input has one `from`, which holds in every ensemble that has both models."""
    for (model, tensor), source in wires.items():
        linked = draft.models[model]["inputs"][tensor].get("from")
        producer = (source or linked or "").rpartition(".")[0]
        is_taken = linked not in (None, source) and (source or producer in steps)
        is_open_elsewhere = (
            source
            and not linked
            and any({model, producer} <= set(other["steps"]) for other in draft.ensembles.values())
        )
        if is_taken or is_open_elsewhere:
            raise InputError(f"another ensemble feeds the input '{tensor}' of {model} differently")
    for (model, tensor), source in wires.items():
        if source:
            draft.models[model]["inputs"][tensor]["from"] = source
