"""Lets Whisper's decoder attend to the encoder's states themselves, where it would read keys and values.

Those are twice as large as the states, for every layer, and would be sent and read for every token. Both projections
are linear. So the keys' can be applied to the query instead, and the values' to the weighted sum of the states.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from triton_builder.core.errors import InputError

_probed_weights: weakref.WeakKeyDictionary[torch.nn.Module, Tensor] = weakref.WeakKeyDictionary()


def can_attend_to_states(model: Any) -> bool:
    return bool(model.config.model_type == "whisper")


@contextmanager
def attending_to_states(model: Any) -> Iterator[None]:
    if not can_attend_to_states(model):
        raise InputError(
            f"a step of {type(model).__name__} cannot take 'encoder_hidden_states'",
            "Give it 'cross' instead, from a model with method: cross.",
        )
    with ExitStack() as patches:
        for layer in model.get_decoder().layers:
            attend = functools.partial(_attend, layer.encoder_attn)
            patches.enter_context(mock.patch.object(layer.encoder_attn, "forward", attend))
        yield


def _attend(attention: Any, hidden_states: Tensor, key_value_states: Tensor, **_: object) -> tuple[Tensor, None]:
    heads, width = attention.num_heads, attention.embed_dim
    # [heads, width], with ones at each head's own channels.
    head_of_channel = torch.arange(width, device=hidden_states.device) // attention.head_dim
    is_own = (head_of_channel == torch.arange(heads, device=hidden_states.device)[:, None]).to(hidden_states.dtype)

    # Each head gets a row of its own: [batch, tokens * heads, width].
    queries = attention.q_proj(hidden_states) * attention.scaling
    queries = (queries.unsqueeze(2) * is_own).flatten(1, 2)
    # A bias of the keys would add the same to all scores of a row, which the softmax ignores.
    queries = queries @ _weight_of(attention.k_proj, like=queries)
    weights = (queries @ key_value_states.transpose(1, 2)).softmax(-1)
    values = attention.v_proj(weights @ key_value_states)
    joined = (values.reshape(values.shape[0], -1, heads, width) * is_own).sum(2)
    return attention.out_proj(joined), None


def _weight_of(projection: Any, like: Tensor) -> Tensor:
    """Under an adapter, the layer's `weight` is only a part of it, so the layer is run on each channel alone."""
    if type(projection) is torch.nn.Linear:
        return projection.weight
    if projection not in _probed_weights:
        channels = torch.eye(int(like.shape[-1]), dtype=like.dtype, device=like.device)
        _probed_weights[projection] = (projection(channels) - projection(0 * channels)).T.detach()
    return _probed_weights[projection]
