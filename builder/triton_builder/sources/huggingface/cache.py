"""Converts between transformers' key-value caches and one tensor that holds all their layers."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import cache_utils
from transformers.cache_utils import DummyLayer, DynamicCache, DynamicLayer, LinearAttentionLayer

from triton_builder.core.errors import InputError
from triton_builder.sources.huggingface.recurrent import StateLayer, StatePart, state_parts

Tensor = torch.Tensor
KNOWN_LAYERS = {
    DummyLayer,
    DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
}


def empty_cache(config: Any) -> Any:
    """Returns a cache for a trial run. One of keys and values alone grows to the layers that use it."""
    cache = DynamicCache(config=config)
    if others := {type(layer) for layer in cache.layers} - KNOWN_LAYERS:
        raise InputError(f"its cache has a {min(kind.__name__ for kind in others)}, which cannot be exported")
    return cache if any(isinstance(layer, LinearAttentionLayer) for layer in cache.layers) else DynamicCache()


@dataclass(frozen=True)
class Stacking:
    """What each layer keeps, as a trial run showed it."""

    attends: Sequence[bool]  # by layer: whether it has keys and values
    parts: Sequence[tuple[int, int]]  # the heads and the width of those layers' keys and then their values
    state: Sequence[StatePart]

    @classmethod
    def of(cls, cache: Any) -> Self:
        tensors, state = tensors_of(cache), list(state_parts(cache))
        if not (tensors or state) or any(tensor.dim() != 4 for tensor in tensors):
            raise InputError("it does not keep keys and values or a state for its layers")
        attends = [getattr(layer, "keys", None) is not None for layer in cache.layers]
        return cls(attends, [(tensor.shape[1], tensor.shape[3]) for tensor in tensors], state)

    @property
    def heads(self) -> int:
        """With no attention at all, one number for each position still counts the positions."""
        return sum(heads for heads, _ in self.parts) or 1

    @property
    def width(self) -> int:
        return max((width for _, width in self.parts), default=1)

    @property
    def state_size(self) -> int:
        return sum(part.size for part in self.state)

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
        parts = zip(*map(self._unstacked, stacks), strict=True)
        length = sum(stack.shape[2] for stack in stacks)
        recurrent = {part.layer for part in self.state}
        cache = DynamicCache()
        for number, attends in enumerate(self.attends):
            if attends:
                kind = _HybridLayer if number in recurrent else _Layer
                cache.layers.append(kind(next(parts), next(parts), length))
            else:
                cache.layers.append(StateLayer(length))
        return cache

    def _unstacked(self, stack: Tensor) -> Iterator[Tensor]:
        for (heads, width), end in zip(self.parts, itertools.accumulate(heads for heads, _ in self.parts), strict=True):
            part = stack[:, end - heads : end]
            yield part if width == self.width else part[..., :width]


class _Layer(DynamicLayer):
    """Joins its parts and the new positions in one copy, and keeps the new ones apart."""

    def __init__(self, keys: Sequence[Tensor], values: Sequence[Tensor], length: int) -> None:
        DynamicLayer.__init__(self)
        self._parts, self._length = (keys, values), length
        self.keys, self.values, self.is_initialized = keys[0], values[0], True  # a cross-attention's are read as is
        self.added: Sequence[Tensor] = ()

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.added, self._length = (keys, values), self._length + keys.shape[2]
        self.keys, self.values = (torch.cat([*old, new], 2) for old, new in zip(self._parts, self.added, strict=True))
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length


class _HybridLayer(_Layer, StateLayer):
    def __init__(self, keys: Sequence[Tensor], values: Sequence[Tensor], length: int) -> None:
        StateLayer.__init__(self, length)
        _Layer.__init__(self, keys, values, length)


def tensors_of(cache: Any) -> list[Tensor]:
    attending = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    return [tensor for layer in attending for tensor in (layer.keys, layer.values)]


def added_to(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers if isinstance(layer, _Layer) for tensor in layer.added]
