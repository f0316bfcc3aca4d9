"""A case is a set of inputs with eager PyTorch's outputs. Recorded ones let a server be checked without the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from triton_builder.core.contract import Sizes

Array = npt.NDArray[Any]
Arrays = dict[str, Array]

RECORDING_LIMIT = 32 * 2**20
SWEEP, OTHER_VALUES, STRING = "sweep", "other values", "string"  # values of `Case.why` that later steps test for
SPECIAL, RECORDED = "special values: ", "recorded request: "  # each starts the `why` of such a case


@dataclass(frozen=True)
class Case:
    sizes: Sizes
    inputs: Arrays
    outputs: Arrays
    why: str = ""  # why this case was chosen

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
        return f"the {self.why.replace(':', '', 1)}" if self.is_recorded else self.why.partition(SPECIAL)[2]

    def served(self) -> "Case":
        """Returns the case with scalars reshaped to [1], since Triton has no rank-0 tensors."""
        return Case(self.sizes, at_least_1d(self.inputs), at_least_1d(self.outputs), self.why)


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


def largest_request(cases: Sequence[Case]) -> int:
    return max(sum(array.nbytes for array in case.inputs.values()) for case in cases)


def within_limit(cases: Sequence[Case], limit: int = RECORDING_LIMIT) -> list[Case]:
    """Returns the cases that fit in `limit` bytes, in order. If none fits, the smallest: validation needs one."""
    kept = []
    for case in cases:
        if case.bytes <= limit:
            kept.append(case)
            limit -= case.bytes
    return kept or [min(cases, key=lambda case: case.bytes)]
