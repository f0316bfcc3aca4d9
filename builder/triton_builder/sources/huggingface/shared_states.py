"""Lets Whisper's decoder attend to the encoder's states, without making keys and values of them.

The keys and values of all layers are many times as large as the states, and every step would be sent them. Both
projections are linear, so they can move to the side that has only a few rows:

    a score:   query · (K state) = (query K) · state
    a result:  Σ weight (V state + bias) = V (Σ weight state) + bias, since the weights sum to 1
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

_probed_weights: weakref.WeakKeyDictionary[torch.nn.Module, dict[object, Tensor]] = weakref.WeakKeyDictionary()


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
    """The other keywords are a cache, which is not needed, and a mask, which Whisper never has here."""
    heads, width = attention.num_heads, attention.embed_dim
    # [heads, width], with ones at each head's own channels.
    head_of_channel = torch.arange(width, device=hidden_states.device) // attention.head_dim
    is_own = (head_of_channel == torch.arange(heads, device=hidden_states.device)[:, None]).to(hidden_states.dtype)

    # Each head gets a row of its own: [batch, tokens * heads, width].
    queries = attention.q_proj(hidden_states) * attention.scaling
    queries = (queries.unsqueeze(2) * is_own).flatten(1, 2)
    # A bias of the keys would add the same to all scores of a row, which the softmax ignores.
    queries = _backwards_through(attention.k_proj, queries)
    weights = (queries @ key_value_states.transpose(1, 2)).softmax(-1)
    values = attention.v_proj(weights @ key_value_states)
    joined = (values.reshape(values.shape[0], -1, heads, width) * is_own).sum(2)
    return attention.out_proj(joined), None


def _backwards_through(projection: Any, rows: Tensor) -> Tensor:
    """Multiplies by the layer's transposed weight, in a call of the layer, so that `keep_fp32` applies to it."""
    weight = projection.weight if type(projection) is torch.nn.Linear else _probed_weight(projection, like=rows)
    with mock.patch.object(projection, "forward", lambda given: given @ weight):
        product: Tensor = projection(rows)
    return product


def _probed_weight(projection: Any, like: Tensor) -> Tensor:
    """Finds a layer's whole weight by running it on the identity matrix. With an adapter, `weight` is only a part."""
    is_eager = not (torch.jit.is_tracing() or torch.compiler.is_exporting())  # or the tensor belongs to one export
    known = _probed_weights.setdefault(projection, {}) if is_eager else {}
    if (kind := (like.dtype, like.device)) not in known:
        identity = torch.eye(int(like.shape[-1]), dtype=like.dtype, device=like.device)
        known[kind] = (projection(identity) - projection(0 * identity)).T.detach()
    return known[kind]
