"""Turns the values that a user types or passes into a request's tensors."""

import itertools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from triton_builder.core.cases import Array, Arrays, Case, as_bytes
from triton_builder.core.contract import BATCH, Tensor
from triton_builder.core.errors import InputError, at, suggest
from triton_builder.core.manifest import Manifest
from triton_builder.system.row_files import Data

log = logging.getLogger(__name__)


def request_of(manifest: Manifest, given: Mapping[str, Any]) -> Arrays:
    """A value may lack its leading axes, and one with a single row goes with every row of the others."""
    tensors = {tensor.name: tensor for tensor in manifest.contract.for_clients.inputs}
    for name in [name for name in given if name not in tensors]:
        raise InputError(f"{manifest.name} has no input '{name}'; {suggest(name, tensors)}")
    if missing := [name for name, tensor in tensors.items() if name not in given and not tensor.optional]:
        raise InputError(
            f"{manifest.name} needs {' and '.join(missing)}", f"Give it as {missing[0]}=VALUE or {missing[0]}=@FILE."
        )
    arrays = {}
    for name, value in given.items():
        with at(name):
            arrays[name] = _shaped(
                _array(value, tensors[name].dtype), tensors[name], batches=manifest.max_batch_size > 0
            )
    rows = max((len(array) for name, array in arrays.items() if tensors[name].shape[:1] == (BATCH,)), default=1)
    return {
        name: array.repeat(rows, 0) if len(array) == 1 and tensors[name].shape[:1] == (BATCH,) else array
        for name, array in arrays.items()
    }


def requests_in(data: Data, manifest: Manifest, most: int) -> list[Case]:
    """Returns the user's own requests, each with its place in the file as `why`."""
    names = [tensor.name for tensor in manifest.contract.for_clients.inputs]
    main = "text" if "text" in names else names[0]  # a reranker's first is its query
    cases = []
    with at(str(data.path)):
        for place, values in itertools.islice(data.rows(main, names), most + 1):
            with at(place):
                cases.append(Case({}, request_of(manifest, values), {}, place))
        if not cases:
            raise InputError("it holds no request")
    if len(cases) > most:
        log.warning("%s: only its first %d requests are sent", data.path, most)
    return cases[:most]


def _array(value: Any, dtype: str) -> Array:
    if dtype == "string":
        each = np.asarray(value, object)
        return as_bytes([_bytes(one) for one in each.flat]).reshape(each.shape)
    try:
        numbers = np.asarray(_numbers(value))
        with np.errstate(invalid="ignore"):
            converted = numbers.astype(dtype)
    except (ValueError, TypeError, OverflowError, EOFError) as error:
        raise InputError(f"it takes {dtype} numbers, as JSON or in a .npy file: {error}") from error
    if numbers.dtype.kind not in "biuf" or (converted.dtype.kind != "f" and (converted != numbers).any()):
        raise InputError(f"its values do not all fit {dtype}")
    return converted


def _numbers(value: Any) -> Any:
    if isinstance(value, Path):
        if value.suffix.lower() in (".npz", ".safetensors"):
            raise InputError(f"{value.name} may hold several arrays; give one as JSON or in a .npy file")
        return np.load(_existing(value)) if value.suffix.lower() == ".npy" else json.loads(_bytes(value))
    if isinstance(value, str):
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return list(map(_numbers, value)) if isinstance(value, list) else value


def _bytes(value: object) -> bytes:
    if isinstance(value, Path):
        return _existing(value).read_bytes()
    return value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")


def _existing(path: Path) -> Path:
    if not path.exists() or path.is_dir():
        raise InputError(f"there is no file {path}", "Check the path. For a text that starts with @, write @@.")
    return path


def _shaped(array: Array, tensor: Tensor, *, batches: bool) -> Array:
    shape = (BATCH, 1) if batches and tensor.shape == (BATCH,) else tensor.served_shape
    if shape == (BATCH, 1) and array.ndim < 2:
        return array.reshape(-1, 1)
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    if array.ndim > len(shape) or any(
        isinstance(axis, int) and axis != size for axis, size in zip(shape, array.shape, strict=True)
    ):
        raise InputError(f"it has the shape {list(array.shape)}, and the model takes [{', '.join(map(str, shape))}]")
    return array
