"""A .safetensors file."""

from pathlib import Path

import safetensors
import torch

from triton_builder.errors import InputError


def read(path: Path) -> dict[str, torch.Tensor]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise InputError(f"not a whole safetensors file ({error})", "Copy or download it again.") from error
