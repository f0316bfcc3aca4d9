"""A case is a set of inputs with eager PyTorch's outputs. Recorded ones let a server be checked without the model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import safetensors.numpy

from triton_builder.contract import Sizes

Array = npt.NDArray[Any]
Arrays = dict[str, Array]

RECORDING_LIMIT = 32 * 2**20
SWEEP, OTHER_VALUES = "sweep", "other values"  # the values of `Case.why` that later steps go by


@dataclass(frozen=True)
class Case:
    sizes: Sizes
    inputs: Arrays
    outputs: Arrays
    why: str = ""  # it was chosen

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.outputs.values()))

    def served(self) -> "Case":
        """As an artifact takes it: Triton has no rank 0."""
        return Case(self.sizes, at_least_1d(self.inputs), at_least_1d(self.outputs), self.why)


def at_least_1d(arrays: Arrays) -> Arrays:
    return {name: np.atleast_1d(array) for name, array in arrays.items()}


def rows_of(arrays: Arrays, rows: slice) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def within_limit(cases: Sequence[Case], limit: int = RECORDING_LIMIT) -> list[Case]:
    """The cases that fit, earlier ones first. If none does, the smallest: validation needs one."""
    kept = []
    for case in cases:
        if case.bytes <= limit:
            kept.append(case)
            limit -= case.bytes
    return kept or [min(cases, key=lambda case: case.bytes)]


def write_cases(path: Path, cases: Sequence[Case]) -> None:
    arrays = {
        f"{index}/{side}/{name}": np.ascontiguousarray(array)
        for index, case in enumerate(cases)
        for side, tensors in (("inputs", case.inputs), ("outputs", case.outputs))
        for name, array in tensors.items()
    }
    path.write_bytes(safetensors.numpy.save(arrays, {"sizes": json.dumps([case.sizes for case in cases])}))


def read_cases(path: Path) -> list[Case]:
    with safetensors.safe_open(path, framework="numpy") as file:
        cases = [Case(sizes, {}, {}) for sizes in json.loads(file.metadata()["sizes"])]
        for key in list(file.keys()):
            index, side, name = key.split("/")
            getattr(cases[int(index)], side)[name] = file.get_tensor(key)
    return cases
