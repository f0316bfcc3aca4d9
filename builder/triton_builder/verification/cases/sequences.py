"""Runs a model that has state through sequences of requests, in eager PyTorch."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from triton_builder.core.axes import shape_at
from triton_builder.core.cases import SPECIAL, Array, Arrays, Case
from triton_builder.core.contract import BATCH, Contract, Sizes, corners, describe, sizes_for
from triton_builder.core.errors import CheckError, InputError, at
from triton_builder.sources.reference import ModelReference
from triton_builder.system.large_arrays import has_nan
from triton_builder.verification.cases.suites import Rollout

FEWEST_STEPS, MOST_STEPS, SHORT = 16, 200, 3
LATE_REQUESTS, STEADY = (1001, 10_001, 100_001), 1e-3
BUDGET = 1e9  # for the longest sequence, in the sweep's units
FIRST_DRAW = 1000  # apart from the draws of single cases
FIX = (
    "Each request alone is right, so errors add up in the state. Use a higher precision, or keep_fp32 for the "
    "layers that update the state; raise 'tolerance' if the model amplifies rounding."
)


def sequences_of(reference: ModelReference, contract: Contract, cost: Callable[[Sizes], float]) -> list[Rollout]:
    """Returns sequences of several lengths, with chunks of the usual, the smallest and varying sizes."""
    dims, rng = contract.for_clients.dims, random.Random(reference.project.spec.seed)
    smallest, usual, _ = corners(dims)
    count = int(min(max(BUDGET / cost(corners(contract.dims)[1] | usual), FEWEST_STEPS), MOST_STEPS))
    plans = {
        "a long sequence": [usual] * count,
        "a second sequence": [usual] * (count // 2),
        "a short sequence": [usual] * SHORT,
    }
    if any(dim.min < dim.max for dim in dims.values()):
        plans["a sequence of the smallest chunks"] = [smallest] * count
        plans["a sequence of varying chunks"] = [
            {name: rng.choice(dim.sizes) for name, dim in dims.items()} for _ in range(FEWEST_STEPS)
        ]

    def carry(step: int, inputs: Arrays, outputs: Arrays) -> Arrays:
        return {name: outputs[output] for name, output in contract.state.items()}

    rollouts = []
    for index, (why, chunks) in enumerate(plans.items()):
        with at(f"in {why}"):
            steps = list(_steps(reference, contract, chunks, FIRST_DRAW + index * MOST_STEPS))
        rollouts.append(Rollout(why, steps[-1].sizes, reference.initial_state, steps, carry, FIX))
    if max(len(rollout.steps) for rollout in rollouts) < 2:
        raise InputError(
            f"state: after one request it is outside the sizes of {', '.join(contract.growing)}",
            "Widen that dim to the longest sequence that clients may send.",
        )
    return rollouts


def late_requests(reference: ModelReference, contract: Contract, rollouts: Sequence[Rollout]) -> list[Case]:
    """Returns requests from far later in a sequence than any rollout goes, if some state grows steadily.

    A counter does, and in fp16 it stops counting at 2048. Its later values follow from its steps so far.
    """
    if not contract.state or contract.growing:
        return []
    steps = rollouts[0].steps[:FEWEST_STEPS]
    states = [reference.initial_state]
    for step in steps:
        outputs = reference.run(step.inputs | states[-1], step.sizes)
        states.append({name: outputs[output] for name, output in contract.state.items()})
    rates = {name: _steady_rate([state[name] for state in states[1:]]) for name in contract.state}
    growing = ", ".join(repr(name) for name, rate in rates.items() if rate.any())
    cases = []
    for number in LATE_REQUESTS if growing else ():
        state = {
            name: (now + rates[name] * (number - len(steps))).astype(now.dtype) for name, now in states[-1].items()
        }
        inputs = {name: (steps[-1].inputs | state)[name] for name in reference.model.inputs}
        with suppress(InputError):  # the model itself ends earlier, as at the end of a table of positions
            outputs = reference.run(inputs, steps[-1].sizes)
            if all(np.isfinite(array).all() for array in outputs.values()):
                cases.append(Case(steps[-1].sizes, inputs, outputs, f"{SPECIAL}{growing} as after {number} requests"))
    return cases


def _steady_rate(values: Sequence[Array]) -> Array:
    """Returns what each element gains with every request, or 0 where that is not always the same."""
    gains = np.diff(np.stack(values).astype(np.float64), axis=0)
    is_steady = np.isclose(gains, gains[-1], rtol=STEADY, atol=0).all(0)
    return np.asarray(np.where(is_steady, gains.mean(0), 0))


def notes_on_state(contract: Contract) -> list[str]:
    if not contract.growing:
        return []
    limit = describe({dim: contract.dims[dim].max for dim in contract.growing})
    return [f"Its state may grow up to {limit}. Clients must end a sequence by then, since a later request fails."]


def _steps(reference: ModelReference, contract: Contract, chunks: list[Sizes], draw: int) -> Iterator[Case]:
    """Yields each request as a client sees it. It stops once the state has outgrown its dims."""
    state, usual = reference.initial_state, corners(contract.dims)[1]
    for step, chunk in enumerate(chunks):
        if (grown := _sizes_of(state, contract)) is None:
            return
        sizes = reference.nearest(usual | chunk) | grown
        inputs = {name: array for name, array in reference.inputs_at(sizes, draw + step).items() if name not in state}
        outputs = reference.run(inputs | state, sizes)
        if broken := [name for name, array in outputs.items() if has_nan(array)]:
            raise CheckError(
                f"the model itself gives NaN in output '{broken[0]}' at request {step + 1}",
                "Check the state's 'initial' value, and each input's 'range'.",
            )
        state = {name: outputs.pop(output) for name, output in contract.state.items()}
        yield Case(sizes, inputs, outputs, step=step)


def _sizes_of(state: Arrays, contract: Contract) -> Sizes | None:
    tensors = [tensor for tensor in contract.inputs if tensor.name in state]
    lengths = (pair for tensor in tensors for pair in zip(tensor.shape, state[tensor.name].shape, strict=True))
    sizes = sizes_for(lengths, contract.dims)
    fits = all(shape_at(tensor.shape, sizes) == list(state[tensor.name].shape) for tensor in tensors)
    is_inside = all(size in contract.dims[dim].sizes for dim, size in sizes.items() if dim != BATCH)
    return sizes if fits and is_inside else None
