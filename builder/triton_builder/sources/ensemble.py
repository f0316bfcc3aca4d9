"""Wires an ensemble by its steps' `from` links, and builds its cases from the steps' cases."""

from collections.abc import Mapping, Sequence

from triton_builder.core.cases import Case
from triton_builder.core.contract import Sizes
from triton_builder.core.errors import InputError, suggest
from triton_builder.core.evidence import Step
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Ensemble, Input


def wire(project: Project, name: str, example: Mapping[str, Case]) -> list[Step]:
    """Maps each step's tensors into the ensemble's one namespace. Its inputs are named first, then its outputs."""
    models = {step: project.spec.models[step] for step in project.chain(name)}
    ensemble = project.spec.ensembles[name]
    taken = {*ensemble.inputs, *ensemble.outputs}

    def claim(step: str, tensor: str) -> str:
        chosen = tensor
        while chosen in taken:
            chosen = f"{step.replace('-', '_').replace('.', '_')}_{chosen}"
        taken.add(chosen)
        return chosen

    inputs: dict[str, dict[str, str]] = {step: {} for step in models}
    declared_as: list[tuple[str, Input, str]] = []
    links = {}
    for step, model in models.items():
        for tensor, declared in model.inputs.items():
            if declared.wire and declared.wire[0] in models:
                links[step, tensor] = declared.wire
                continue
            if (step, tensor) in ensemble.input_names:
                inputs[step][tensor] = ensemble.input_names[step, tensor]
                continue
            # Steps that declare an input alike, such as a mask, share it.
            shared = next((outer for *twin, outer in declared_as if twin == [tensor, declared]), None)
            inputs[step][tensor] = shared or claim(step, tensor)
            declared_as.append((tensor, declared, inputs[step][tensor]))
    produced = [(step, tensor) for step in models for tensor in example[step].outputs]
    for step, tensor in ensemble.output_names.keys() - set(produced):
        raise InputError(f"outputs: {step} has no output '{tensor}'; {suggest(tensor, example[step].outputs)}")
    # Triton refuses a tensor that nothing uses.
    used = [one for one in produced if not ensemble.outputs or one in ensemble.output_names or one in links.values()]
    outputs = {
        one: ensemble.output_names.get(one) or claim(*one)
        for one in sorted(used, key=lambda one: one in links.values())
    }
    for (step, tensor), link in links.items():
        inputs[step][tensor] = outputs[link]
    for step in models.keys() - {step for step, _ in used}:
        raise InputError(f"outputs: nothing uses the step {step}", "Name one of its outputs, or remove it.")
    return [
        Step(
            model=step, inputs=inputs[step], outputs={own: outputs[step, own] for source, own in used if source == step}
        )
        for step in models
    ]


def ensemble_case(steps: Sequence[Step], sizes: Sizes, cases: Mapping[str, Case], named: Ensemble) -> Case:
    """By default, the ensemble's inputs are what no step produces, and its outputs what none consumes."""
    consumed = {outer: cases[step.model].inputs[inner] for step in steps for inner, outer in step.inputs.items()}
    produced = {outer: cases[step.model].outputs[inner] for step in steps for inner, outer in step.outputs.items()}
    inputs = dict.fromkeys([*named.inputs, *(name for name in consumed if name not in produced)])
    outputs = named.outputs or [name for name in produced if name not in consumed]
    return Case(sizes, {name: consumed[name] for name in inputs}, {name: produced[name] for name in outputs})
