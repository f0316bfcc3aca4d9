"""The interface of a decoder with a key-value cache, which the checks and the tasks rely on.

A step takes `input_ids` and the cache, and gives the next token's `logits`. The cache is in two parts, each
[batch, heads, positions, width] with the keys and values of all layers along `heads`: `past`, and then `recent`.
A step gives back only `recent` with the new tokens appended, as `present`, so that most of the cache is never
copied out. `padding` counts each row's unused positions at the start of `past`, and `cross` holds the keys and
values of an encoder's states, unless the step takes those `encoder_hidden_states` themselves. A decoder with recurrent
layers also takes their `state`, and gives `next_state`.
"""

from abc import ABC, abstractmethod

import torch


class CachedDecoder(ABC):
    @abstractmethod
    def require_context(self, context: int) -> None:
        """Raises InputError if no cache gives the model's own answers for texts of so many tokens."""

    @abstractmethod
    def uncached_logits(self, input_ids: torch.Tensor, **encoded: torch.Tensor) -> torch.Tensor:
        """Returns the logits after every token, with no cache. `encoded` are the encoder's states and their mask."""
