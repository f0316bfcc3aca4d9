"""Looks for inputs on which an output varies. While it does not, an export that ignores its inputs would pass."""

from collections.abc import Iterator

import numpy as np

from triton_builder.core.cases import Array, Arrays, Case
from triton_builder.core.contract import Sizes
from triton_builder.sources.reference import ModelReference
from triton_builder.verification.traces.observation import Observation

TRIES, FIRST_DRAW = 48, 7000  # apart from the draws of other cases
GAINS = (1, 3, 10)


def outputs_that_must_vary(reference: ModelReference, example: Case, observed: Observation) -> list[str]:
    """Returns the outputs that are computed from the inputs' values. One that follows only sizes may be constant."""
    state = {carried.served_output for carried in reference.project.state(reference.name)}
    names = [name for name in example.outputs if name not in state]
    if not reference.is_program:
        return [name for name in names if name in observed.data_outputs]
    # A file hides what its outputs follow. A table of anchors may be constant, but not a map of one value.
    return [name for name in names if example.outputs[name].size > 1 and np.ptp(example.outputs[name] * 1.0) == 0]


def varied_inputs(reference: ModelReference, sizes: Sizes) -> Iterator[Arrays]:
    """Yields further draws that are louder or smoother than noise, which a model that averages turns into nothing."""
    for turn in range(TRIES):
        generator = np.random.default_rng([reference.project.spec.seed, turn])
        inputs = dict(reference.inputs_at(sizes, FIRST_DRAW + turn))
        for name, array in inputs.items():
            declared = reference.model.inputs[name]
            if declared.link or declared.mask or not array.size:
                continue
            array = _smoothed(array, generator)
            if array.dtype.kind == "f":
                array = np.clip(array * GAINS[turn % len(GAINS)], *declared.range_at(sizes) or (-np.inf, np.inf))
            inputs[name] = np.array(array, inputs[name].dtype)
        yield inputs


def _smoothed(array: Array, generator: np.random.Generator) -> Array:
    """Repeats values in runs along about half of the axes."""
    for axis, length in enumerate(array.shape):
        if generator.random() < 0.5:
            run = max(length // int(generator.integers(1, 4)), 1)
            array = array.take(np.arange(length) // run, axis)
    return array
