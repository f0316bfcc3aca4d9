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
SWEEP, OTHER_VALUES, STRING = "sweep", "other values", "string"  # the values of `Case.why` that later steps go by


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


def as_bytes(texts: object) -> Array:
    """Strings as Triton has them: an array of bytes objects."""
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
    """The cases that fit, earlier ones first. If none does, the smallest: validation needs one."""
    kept = []
    for case in cases:
        if case.bytes <= limit:
            kept.append(case)
            limit -= case.bytes
    return kept or [min(cases, key=lambda case: case.bytes)]


def write_cases(path: Path, cases: Sequence[Case]) -> None:
    """safetensors has no strings, so those go into its metadata, one letter for each byte."""
    arrays, strings = {}, {}
    for index, case in enumerate(cases):
        for side, tensors in (("inputs", case.inputs), ("outputs", case.outputs)):
            for name, array in at_least_1d(tensors).items():
                if array.dtype.kind == "O":
                    strings[f"{index}/{side}/{name}"] = [array.shape, [text.decode("latin1") for text in array.flat]]
                else:
                    arrays[f"{index}/{side}/{name}"] = np.ascontiguousarray(array)
    metadata = {"sizes": json.dumps([case.sizes for case in cases])}
    if strings:
        # One key only: safetensors writes several in any order, and a repository must come out the same every time.
        metadata = {"cases": json.dumps({"sizes": [case.sizes for case in cases], "strings": strings})}
    path.write_bytes(safetensors.numpy.save(arrays, metadata))


def read_cases(path: Path) -> list[Case]:
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = {key: json.loads(text) for key, text in file.metadata().items()}
        arrays = {key: file.get_tensor(key) for key in list(file.keys())}
    metadata = metadata.get("cases", metadata)
    for key, (shape, texts) in metadata.get("strings", {}).items():
        arrays[key] = as_bytes([text.encode("latin1") for text in texts]).reshape(shape)
    cases = [Case(sizes, {}, {}) for sizes in metadata["sizes"]]
    for key, array in arrays.items():
        index, side, name = key.split("/")
        getattr(cases[int(index)], side)[name] = array
    return cases
