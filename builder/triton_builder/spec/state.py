"""The form in which Triton holds a model's state, and the rules for declaring one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from triton_builder.core.axes import Axis, dims_in, normalized, size_of
from triton_builder.core.contract import BATCH, Dim, corners
from triton_builder.core.errors import suggest
from triton_builder.spec.schema import Model


@dataclass(frozen=True)
class Carried:
    """One tensor of state, with its batch first."""

    input: str
    output: str  # as the spec names it
    served_output: str
    shape: tuple[Axis, ...]  # as it is served
    padded: tuple[int, ...]  # Triton starts an axis that varies at length 1, so these get an unused first position
    is_widened: bool  # a state cannot be reshaped, so one value for each row is held as [batch, 1]


def carried_by(model: Model, dims: Mapping[str, Dim]) -> list[Carried]:
    found, (smallest, _, largest) = [], corners(dims)
    for name, served_output in _served_outputs(model).items():
        shape = model.batch_first_shape(name)
        padded = [index for index, axis in enumerate(shape) if size_of(axis, smallest) == 0 < size_of(axis, largest)]
        served = [normalized(f"({axis}) + 1") if index in padded else axis for index, axis in enumerate(shape)]
        served += [1] if shape == [BATCH] else []
        output = model.state[name].next
        found.append(Carried(name, output, served_output, tuple(served), tuple(padded), shape == [BATCH]))
    return found


def _served_outputs(model: Model) -> dict[str, str]:
    """Triton pairs the states' inputs and outputs in the order of their names, whatever its config says."""
    outputs = {name: state.next for name, state in sorted(model.state.items())}
    if list(outputs.values()) == sorted(outputs.values()):
        return outputs
    return {name: f"next_state_{name}" for name in outputs}


def wrong_state(model: Model) -> Iterator[tuple[str, str]]:
    for name, state in model.state.items():
        if name not in model.inputs:
            yield "state", f"there is no input '{name}'; {suggest(name, model.inputs)}"
        elif model.inputs[name].from_:
            yield "state", f"'{name}' is fed by another model, so it cannot be state too"
        if model.outputs and state.next not in model.outputs:
            yield "state", f"there is no output '{state.next}'; {suggest(state.next, model.outputs)}"
    outputs = [state.next for state in model.state.values()]
    if len(set(outputs)) < len(outputs):
        yield "state", "each state needs an output of its own"
    if model.state and model.inputs.keys() <= model.state.keys():
        yield "state", "every input is state, and a request needs one of its own"
    if "sequences" in model.model_fields_set and not model.state:
        yield "sequences", "this needs 'state'"
    if (given := model.config.get("sequence_batching")) is not None:
        if "state" in given or not (model.has_own_code or (model.state and "control_input" not in given)):
            fix = "keep it by correlation_id()" if model.has_own_code else "declare it as in state: {h: next_h}"
            yield "config", f"sequence_batching written by hand would not carry the state; {fix}"
    elif model.state and "dynamic_batching" in model.config:
        yield "config", "a model with state has the sequence batcher; set its delay and sizes under 'batching'"


def wrong_state_sizes(model: Model, dims: Mapping[str, Dim]) -> Iterator[tuple[str, str]]:
    smallest, _, largest = corners(dims)
    if model.state and smallest.get(BATCH, 1) > 1:
        yield "dims", f"a sequence is one row, so '{BATCH}' must start at 1 in a model with state"
    for name in [name for name in model.state if name in model.inputs]:
        for axis in [axis for axis in model.batch_first_shape(name) if BATCH not in dims_in(axis)]:
            if 1 < (first := size_of(axis, smallest)) < size_of(axis, largest):
                yield "state", f"'{name}' grows along '{axis}', so that must start at 0 or 1, not at {first}"
