"""Wires an ensemble by its steps' `from` links, and builds its cases from the steps' cases."""

from collections.abc import Mapping, Sequence

from triton_builder.core.cases import Case
from triton_builder.core.contract import Sizes
from triton_builder.core.evidence import Step
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Input


def wire(project: Project, name: str, example: Mapping[str, Case]) -> list[Step]:
    """Maps each step's tensors into the ensemble's one namespace. Its inputs are named first, then its outputs."""
    models = {step: project.spec.models[step] for step in project.chain(name)}
    taken: set[str] = set()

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
            # Steps that declare an input alike, such as a mask, share it.
            shared = next((outer for *twin, outer in declared_as if twin == [tensor, declared]), None)
            inputs[step][tensor] = shared or claim(step, tensor)
            declared_as.append((tensor, declared, inputs[step][tensor]))
    produced = [(step, tensor) for step in models for tensor in example[step].outputs]
    outputs = {output: claim(*output) for output in sorted(produced, key=lambda output: output in links.values())}
    for (step, tensor), link in links.items():
        inputs[step][tensor] = outputs[link]
    return [
        Step(
            model=step, inputs=inputs[step], outputs={tensor: outputs[step, tensor] for tensor in example[step].outputs}
        )
        for step in models
    ]


def ensemble_case(steps: Sequence[Step], sizes: Sizes, cases: Mapping[str, Case]) -> Case:
    """Returns the ensemble's case. Its inputs are what no step produces, and its outputs what no step consumes."""
    consumed = {outer: cases[step.model].inputs[inner] for step in steps for inner, outer in step.inputs.items()}
    produced = {outer: cases[step.model].outputs[inner] for step in steps for inner, outer in step.outputs.items()}
    return Case(
        sizes,
        {name: array for name, array in consumed.items() if name not in produced},
        {name: array for name, array in produced.items() if name not in consumed},
    )
