"""Checkpoints, each format read into a mapping of tensors. Reading one never runs code that it holds."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from triton_builder.checkpoints import safetensors_file, torch_file
from triton_builder.errors import InputError

READERS: dict[str, Callable[[Path], Mapping[str, torch.Tensor]]] = {
    ".safetensors": safetensors_file.read,
    **dict.fromkeys([".pt", ".pth", ".bin", ".ckpt"], torch_file.read),
}


def read_checkpoint(path: Path) -> Mapping[str, torch.Tensor]:
    if path.suffix not in READERS or not path.is_file():
        raise InputError(f"expected a file ending in {' or '.join(READERS)}")
    return READERS[path.suffix](path)
