"""Converts between transformers' key-value caches and one tensor that holds all their layers."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from triton_builder.core.errors import InputError

Tensor = torch.Tensor


def require_keys_and_values(config: Any) -> None:
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    if others := kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise InputError(f"its cache has a {min(kind.__name__ for kind in others)}, which is not keys and values")


@dataclass(frozen=True)
class Stacking:
    """The heads and the width of each layer's keys and then its values, as a trial run showed them."""

    parts: Sequence[tuple[int, int]]

    @classmethod
    def of(cls, cache: Any) -> Self:
        tensors = tensors_of(cache)
        if not tensors or any(tensor is None or tensor.dim() != 4 for tensor in tensors):
            raise InputError("it does not keep keys and values for each of its layers")
        return cls([(tensor.shape[1], tensor.shape[3]) for tensor in tensors])

    @property
    def heads(self) -> int:
        return sum(heads for heads, _ in self.parts)

    @property
    def width(self) -> int:
        return max(width for _, width in self.parts)

    def stacked(self, tensors: Sequence[Tensor]) -> Tensor:
        widened = (
            tensor if width == self.width else torch.nn.functional.pad(tensor, [0, self.width - width])
            for tensor, (_, width) in zip(tensors, self.parts, strict=True)
        )
        return torch.cat(list(widened), 1)

    def as_cache(self, *stacks: Tensor) -> Any:
        """Returns a cache of these stacks' positions, in turn.

        Every layer keeps all of them, and transformers' masks apply the sliding windows.
        """
        parts = list(zip(*map(self._unstacked, stacks), strict=True))
        cache, length = DynamicCache(), sum(stack.shape[2] for stack in stacks)
        cache.layers = [_Layer(keys, values, length) for keys, values in zip(parts[::2], parts[1::2], strict=True)]
        return cache

    def _unstacked(self, stack: Tensor) -> Iterator[Tensor]:
        for (heads, width), end in zip(self.parts, itertools.accumulate(heads for heads, _ in self.parts), strict=True):
            part = stack[:, end - heads : end]
            yield part if width == self.width else part[..., :width]


class _Layer(DynamicLayer):
    """Joins its parts and the new positions in one copy, and keeps the new ones apart."""

    def __init__(self, keys: Sequence[Tensor], values: Sequence[Tensor], length: int) -> None:
        super().__init__()
        self._parts, self._length = (keys, values), length
        self.keys, self.values, self.is_initialized = keys[0], values[0], True  # a cross-attention's are read as is
        self.added: Sequence[Tensor] = ()

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.added, self._length = (keys, values), self._length + keys.shape[2]
        self.keys, self.values = (torch.cat([*old, new], 2) for old, new in zip(self._parts, self.added, strict=True))
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length


def tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def added_to(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in layer.added]
