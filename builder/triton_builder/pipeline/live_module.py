"""Turns a module in memory into a spec with its files, so that it is built and checked as any other model is."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
import yaml

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import InputError

# cloudpickle carries the code of classes that no file defines, as those of a notebook.
FACTORY = """import pathlib
import pickle


def load():
    return pickle.loads(pathlib.Path(__file__).with_name("module.pickle").read_bytes())
"""
Example = Mapping[str, Any]


def write_project(folder: Path, module: torch.nn.Module, examples: Sequence[Example], name: str, form: str) -> Path:
    """Returns the spec. The examples become its recorded requests."""
    requests, arguments = _as_requests(examples)
    dims, shapes = _dims_and_shapes(requests)
    inputs = {
        tensor: {"dtype": requests[0][tensor].dtype.name, "shape": shape}
        | _values(tensor, [request[tensor] for request in requests], shape, dims)
        | ({"argument": arguments[tensor]} if "." in arguments[tensor] else {})
        for tensor, shape in shapes.items()
    }
    try:
        pickled = cloudpickle.dumps(module)
    except Exception as error:  # pickling runs the user's code
        raise InputError(
            f"the module cannot be sent to the process that builds it: {error}",
            "Remove what cannot be pickled, such as a lock or an open file. Or name a factory in a spec.",
        ) from error
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "requests").mkdir(parents=True)
    (folder / "module.pickle").write_bytes(pickled)
    (folder / "live_module.py").write_text(FACTORY)
    for number, request in enumerate(requests, 1):
        np.savez(folder / "requests" / f"example_{number}.npz", allow_pickle=False, **request)
    model = {"source": "module", "format": form, "inputs": inputs, "examples": "requests/"}
    spec = {"sources": {"module": {"factory": "live_module.py:load"}}, "dims": dims, "models": {name: model}}
    (folder / "builder.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return folder / "builder.yaml"


def _as_requests(examples: Sequence[Example]) -> tuple[list[Arrays], dict[str, str]]:
    """Returns flat requests, and for each of their tensors its place among the arguments."""
    if isinstance(examples, Mapping) or not examples or not all(isinstance(one, Mapping) for one in examples):
        raise InputError(
            "a module needs examples: a list of its arguments by name",
            'Give the smallest and the largest, as in examples=[{"ids": short}, {"ids": long}].',
        )
    flat = [dict(leaf for key, value in example.items() for leaf in _leaves(str(key), value)) for example in examples]
    kinds = [{path: (array.dtype.name, array.ndim) for path, array in one.items()} for one in flat]
    if unlike := [number for number, one in enumerate(kinds, 1) if one != kinds[0]]:
        raise InputError(f"example {unlike[0]} has other tensors, dtypes or ranks than the first")
    names = {path: re.sub(r"\W", "_", path) for path in flat[0]}
    return [{names[path]: one[path] for path in names} for one in flat], {name: path for path, name in names.items()}


def _leaves(path: str, value: object) -> list[tuple[str, Array]]:
    if isinstance(value, torch.Tensor):
        exact = value.float() if value.dtype == torch.bfloat16 else value
        return [(path, exact.detach().cpu().numpy())]
    if isinstance(value, np.ndarray):
        return [(path, value)]
    if isinstance(value, Mapping | tuple):
        children = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [leaf for key, child in children for leaf in _leaves(f"{path}.{key}", child)]
    raise InputError(
        f"the example's '{path}' is a {type(value).__name__}, and not a tensor",
        'Fix its value with an override, as in overrides=["models.NAME.constants={mode: fast}"].',
    )


def _dims_and_shapes(requests: Sequence[Arrays]) -> tuple[dict[str, dict[str, int]], dict[str, list[int | str]]]:
    """Axes whose sizes go together in every example are one dim."""
    shapes = {name: list(zip(*(one[name].shape for one in requests), strict=True)) for name in requests[0]}
    rows = next((axes[0] for axes in shapes.values() if axes), None)
    names: dict[tuple[int, ...], str] = {}
    dims, named = {}, {}
    for tensor, axes in shapes.items():
        named[tensor] = shape = list[int | str]()
        for index, sizes in enumerate(axes):
            if index == 0 and sizes == rows:
                dims[BATCH] = {"min": 1, "opt": min(max(sizes), 2), "max": max(sizes)}
                shape.append(BATCH)
            elif len(set(sizes)) == 1:
                shape.append(sizes[0])
            else:
                dim = names.setdefault(sizes, f"length{len(names) + 1}" if names else "length")
                dims[dim] = {"min": min(sizes), "opt": sorted(sizes)[len(sizes) // 2], "max": max(sizes)}
                shape.append(dim)
    return dims, named


def _values(name: str, arrays: Sequence[Array], shape: Sequence[int | str], dims: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that keep generated values like the examples'."""
    values = np.concatenate([array.ravel() for array in arrays])
    if "mask" in name and len(shape) == 2 and np.isin(values, (0, 1)).all():
        return {"mask": "padding" if "pad" in name else "attention"}
    if values.dtype.kind == "b" or not values.size or not np.isfinite(values).all():
        return {}
    lengths = dims.keys() - {BATCH}
    if values.dtype.kind != "f" and re.search(r"(^|_)len(gth)?s?$", name) and len(lengths) == 1:
        return {"range": [1, lengths.pop()]}
    is_like_noise = values.dtype.kind == "f" and values.min() < 0 < values.max() and 0.5 < values.std() < 2
    return {} if is_like_noise else {"range": [values.min().item(), values.max().item()]}
