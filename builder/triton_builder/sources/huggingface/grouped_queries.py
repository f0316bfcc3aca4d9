"""Lets a group of query heads share its keys and values, where transformers would copy the cache for each head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import Tensor
from torch.nn import functional
from transformers.integrations import sdpa_attention


@contextmanager
def shared_keys_and_values() -> Iterator[None]:
    attend = functional.scaled_dot_product_attention

    def attend_in_groups(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *rest: Any, **options: Any
    ) -> Tensor:
        """A group's queries are lined up as further positions of one head."""
        if not options.get("enable_gqa") or attn_mask is None:
            return attend(query, key, value, attn_mask, *rest, **options)
        heads, key_heads = int(query.shape[1]), int(key.shape[1])
        mask = attn_mask.expand(-1, -1, query.shape[2], -1)
        is_shared = mask.shape[1] == 1  # by all heads
        mask = mask.repeat(1, 1, heads // key_heads, 1) if is_shared else _lined_up(mask, key_heads)
        attended = attend(_lined_up(query, key_heads), key, value, mask, *rest, **options | {"enable_gqa": False})
        return attended.reshape(query.shape[0], heads, -1, value.shape[3])

    with (
        mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", return_value=True),
        mock.patch.object(functional, "scaled_dot_product_attention", attend_in_groups),
    ):
        yield


def _lined_up(tensor: Tensor, key_heads: int) -> Tensor:
    return tensor.reshape(tensor.shape[0], key_heads, -1, tensor.shape[3])
