"""Reads the named tensors that a user saved, and gives them the dtypes of a model's inputs."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from triton_builder.core.cases import Array, as_bytes
from triton_builder.core.errors import InputError

SUFFIXES = (".json", ".npz", ".safetensors")
JSON_FORM = 'expected the body of an HTTP request to Triton: {"inputs": [{"name": ..., "shape": ..., "data": ...}]}'


def read_tensors(path: Path) -> Mapping[str, object]:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix.lower() == ".json":
        return _request_body(json.loads(path.read_bytes()))
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def _request_body(body: object) -> dict[str, Array]:
    if not (isinstance(body, dict) and isinstance(inputs := body.get("inputs"), list)):
        raise InputError(JSON_FORM)
    for one in inputs:
        if not (isinstance(one, dict) and one.keys() >= {"name", "shape"}):
            raise InputError(JSON_FORM)
        if "data" not in one:
            raise InputError(f"'{one['name']}' has no data in the JSON; save binary tensors as .npz")
        if np.size(one["data"]) != np.prod(one["shape"]):
            raise InputError(f"'{one['name']}' has {np.size(one['data'])} values, and the shape {one['shape']}")
    return {one["name"]: np.reshape(one["data"], one["shape"]) for one in inputs}


def as_declared(name: str, value: object, dtype: str) -> Array:
    """Converts a tensor, an array or a list to a dtype, unless that loses more than precision."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    if dtype == "string":
        return as_bytes(value)
    array = np.asarray(value)
    are_integers = array.dtype.kind in "iu" and np.dtype(dtype).kind in "iub"
    if not (are_integers or np.can_cast(array.dtype, dtype, "same_kind")):
        raise InputError(f"'{name}' is {array.dtype}, but is declared as {dtype}")
    converted = array.astype(dtype)
    if are_integers and (converted != array).any():
        raise InputError(f"'{name}' holds {array[converted != array][0]}, but is declared as {dtype}")
    return converted
