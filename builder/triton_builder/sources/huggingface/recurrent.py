"""Converts between the state of state-space, linear-attention and convolution layers and one flat tensor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

Tensor = torch.Tensor


@dataclass(frozen=True)
class StatePart:
    layer: int
    kind: str  # the layer's attribute
    index: int
    shape: Sequence[int]  # of one row

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def state_parts(cache: Any) -> Iterator[StatePart]:
    for number, layer in enumerate(cache.layers):
        for kind in ("conv_states", "recurrent_states"):
            for index, tensor in getattr(layer, kind, {}).items():
                if tensor is not None:
                    yield StatePart(number, kind, index, tuple(tensor.shape[1:]))


def load_state(cache: Any, parts: Sequence[StatePart], state: Tensor) -> None:
    """A state of zeros is that before the first token."""
    for part, flat in zip(parts, state.split([part.size for part in parts], 1), strict=True):
        layer = cache.layers[part.layer]
        getattr(layer, part.kind)[part.index] = flat.reshape(-1, *part.shape).clone()  # some are written in place
        layer.has_previous_state[part.index] = True


def flat_state(cache: Any, parts: Sequence[StatePart]) -> Tensor:
    return torch.cat([getattr(cache.layers[part.layer], part.kind)[part.index].flatten(1) for part in parts], 1)


class StateLayer(LinearAttentionLayer):
    """Replaces its tensors where transformers' own layer keeps buffers and a counter, which an export would freeze."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, **_: object) -> Tensor:
        before = self.conv_states[state_idx]
        joined = torch.cat([before, conv_states], -1)
        self.conv_states[state_idx] = joined[..., -before.shape[-1] :]
        return joined

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: object) -> Tensor:
        last: Tensor = recurrent_states if isinstance(recurrent_states, Tensor) else recurrent_states[-1]
        self.recurrent_states[state_idx] = last
        return last

    def increase_count(self, state_idx: int) -> None:
        pass

    def get_seq_length(self) -> int:
        return self._length
