"""Reads a .safetensors file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors

from triton_builder.core.errors import InputError
from triton_builder.sources.checkpoints.contents import COPY_AGAIN, Checkpoint, Stored

KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}


def read(path: Path) -> Checkpoint:
    def tensors(keys: Sequence[str]) -> dict[str, Any]:
        with safetensors.safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in keys}

    try:
        with safetensors.safe_open(path, framework="pt") as file:
            slices = {key: file.get_slice(key) for key in list(file.keys())}
            stored = {key: Stored(tuple(part.get_shape()), _dtype(part.get_dtype())) for key, part in slices.items()}
    except safetensors.SafetensorError as error:
        raise InputError(f"it is cut short, or its header is damaged ({error})", COPY_AGAIN) from error
    return Checkpoint("safetensors", stored, tensors)


def _dtype(code: str) -> str:
    name = re.sub(r"^[A-Z]+(?=\d)", lambda kind: KINDS.get(kind[0], kind[0]), code).lower()
    return "float8_e4m3fn" if name == "float8_e4m3" else name
