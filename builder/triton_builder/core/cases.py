"""A case is a set of inputs with eager PyTorch's outputs. Recorded ones let a server be checked without the model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from triton_builder.core.contract import Sizes

Array = npt.NDArray[Any]
Arrays = dict[str, Array]

RECORDING_LIMIT = 32 * 2**20
SWEEP, OTHER_VALUES, STRING = "sweep", "other values", "string"  # values of `Case.why` that later steps test for
SPECIAL, RECORDED = "special values: ", "recorded request: "  # each starts the `why` of such a case
SAMPLE = "sample: "  # likewise, for one that is held out of a calibration, or made by a task
# Ends an expected text after which anything may follow, since a tie decides it. No UTF-8 text holds these bytes.
OPEN_END = b"\xff...\xff"


@dataclass(frozen=True)
class Case:
    sizes: Sizes
    inputs: Arrays
    outputs: Arrays
    why: str = ""  # why this case was chosen
    step: int = 0  # its place in a sequence of requests

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.outputs.values()))

    @property
    def is_special(self) -> bool:
        return self.why.startswith(SPECIAL)

    @property
    def is_recorded(self) -> bool:
        return self.why.startswith(RECORDED)

    @property
    def values(self) -> str:
        """Says what its values are, unless they are generated like most."""
        is_named = self.why.startswith((RECORDED, SAMPLE))
        return f"the {self.why.replace(':', '', 1)}" if is_named else self.why.partition(SPECIAL)[2]

    def served(self) -> "Case":
        """Returns the case with scalars reshaped to [1], since Triton has no rank-0 tensors."""
        return replace(self, inputs=at_least_1d(self.inputs), outputs=at_least_1d(self.outputs))


def at_least_1d(arrays: Arrays) -> Arrays:
    return {name: np.atleast_1d(array) for name, array in arrays.items()}


def as_bytes(texts: object) -> Array:
    """Returns the strings as Triton represents them: an array of bytes objects."""
    given = np.asarray(texts, object)
    encoded = (text if isinstance(text, bytes) else str(text).encode() for text in given.flat)
    return np.fromiter(encoded, object).reshape(given.shape)


def dtype_name(array: Array) -> str:
    return "string" if array.dtype.kind == "O" else array.dtype.name


def rows_of(arrays: Arrays, rows: slice) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def stacked(each: Sequence[Arrays]) -> Arrays:
    """Joins requests or answers along their rows. It keeps the tensors that all have, with rows of one shape."""

    def is_shared(name: str) -> bool:
        return all(name in one and one[name].shape[1:] == each[0][name].shape[1:] for one in each)

    return {name: np.concatenate([one[name] for one in each]) for name in filter(is_shared, each[0])}


def joined(responses: Sequence[Arrays]) -> Arrays:
    """Joins the responses of a decoupled model along each output's last axis. Raises ValueError if they do not fit."""
    if len(responses) == 1:
        return responses[0]
    names = dict.fromkeys(name for response in responses for name in response)
    return {name: np.concatenate([np.atleast_1d(one[name]) for one in responses if name in one], -1) for name in names}


def sequences_in(cases: Sequence[Case]) -> list[list[Case]]:
    """Splits cases into their sequences. A case of a model without state is a sequence of its own."""
    starts = [index for index, case in enumerate(cases) if case.step == 0]
    return [list(cases[start:end]) for start, end in itertools.pairwise([*starts, len(cases)])]


def largest_request(cases: Sequence[Case]) -> int:
    return max(sum(array.nbytes for array in case.inputs.values()) for case in cases)


def within_limit(cases: Sequence[Case], limit: int = RECORDING_LIMIT) -> list[Case]:
    """Returns the cases that fit in `limit` bytes, in order. If none fits, the smallest: validation needs one.

    Sequences are cut short at about the same step.
    """
    sequences = sequences_in(cases)
    kept: list[list[Case]] = [[] for _ in sequences]
    for step in range(max(map(len, sequences))):
        for sequence, start in zip(sequences, kept, strict=True):
            if len(start) == step < len(sequence) and sequence[step].bytes <= limit:
                start.append(sequence[step])
                limit -= sequence[step].bytes
    return list(itertools.chain(*kept)) or min(sequences, key=lambda sequence: sequence[0].bytes)[:2]
