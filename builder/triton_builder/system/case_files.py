"""Reads and writes recorded cases as safetensors."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from triton_builder.core.cases import Case, as_bytes, at_least_1d


def write_cases(path: Path, cases: Sequence[Case]) -> None:
    """Writes cases to a safetensors file. It has no string dtype, so strings go into its metadata as Latin-1."""
    arrays, strings = {}, {}
    for index, case in enumerate(cases):
        for side, tensors in (("inputs", case.inputs), ("outputs", case.outputs)):
            for name, array in at_least_1d(tensors).items():
                if array.dtype.kind == "O":
                    strings[f"{index}/{side}/{name}"] = [array.shape, [text.decode("latin1") for text in array.flat]]
                else:
                    arrays[f"{index}/{side}/{name}"] = np.ascontiguousarray(array)
    sizes, steps = [case.sizes for case in cases], [case.step for case in cases]
    metadata = {"sizes": json.dumps(sizes)}
    if strings or any(steps):
        # One key only: safetensors writes several in any order, and a repository must come out the same every time.
        metadata = {"cases": json.dumps({"sizes": sizes, "strings": strings, "steps": steps})}
    path.write_bytes(safetensors.numpy.save(arrays, metadata))


def read_cases(path: Path) -> list[Case]:
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = {key: json.loads(text) for key, text in file.metadata().items()}
        arrays = {key: file.get_tensor(key) for key in list(file.keys())}
    metadata = metadata.get("cases", metadata)
    for key, (shape, texts) in metadata.get("strings", {}).items():
        arrays[key] = as_bytes([text.encode("latin1") for text in texts]).reshape(shape)
    steps = metadata.get("steps") or [0] * len(metadata["sizes"])
    cases = [Case(sizes, {}, {}, step=step) for sizes, step in zip(metadata["sizes"], steps, strict=True)]
    for key, array in arrays.items():
        index, side, name = key.split("/")
        getattr(cases[int(index)], side)[name] = array
    return cases
