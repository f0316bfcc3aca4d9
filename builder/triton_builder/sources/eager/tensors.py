"""Converts between NumPy arrays and torch tensors."""

from collections.abc import Mapping
from typing import TypeVar

import torch

from triton_builder.core.cases import Array, Arrays
from triton_builder.system.large_arrays import stored_copy, writable_copy

Key = TypeVar("Key")


def to_tensors(arrays: Arrays, device: str) -> dict[str, torch.Tensor]:
    """Converts arrays to tensors. It copies them, because a model may write to its inputs."""
    return {name: torch.from_numpy(writable_copy(array)).to(device) for name, array in arrays.items()}


def to_arrays(tensors: Mapping[Key, torch.Tensor]) -> dict[Key, Array]:
    """Converts tensors to arrays. It copies them, because a model may reuse the memory of its outputs."""
    widened = {name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor for name, tensor in tensors.items()}
    return {name: stored_copy(tensor.detach().cpu().numpy()) for name, tensor in widened.items()}
