"""Defines the common form that every checkpoint format is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

COPY_AGAIN = "Copy or download it again."
EXTRA_STATE = "_extra_state"  # what a module's get_extra_state returned, which need not be a tensor


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, value: object) -> Self:
        if isinstance(value, torch.Tensor):
            return cls(tuple(value.shape), str(value.dtype).removeprefix("torch."))
        return cls((), "object")


@dataclass(frozen=True)
class Checkpoint:
    layout: str
    tensors: dict[str, Stored]  # the keys of nested dicts are joined with dots
    read: Callable[[Sequence[str]], dict[str, Any]]
    not_run: list[str] = field(default_factory=list)  # the classes and functions of its pickle that were not loaded
