"""Exports long attention as ONNX Runtime's fused operator, which never holds the whole matrix of scores."""

from typing import Any

import torch
from torch import Tensor

SHORTEST = 256  # below this, the scores fit in the processor's cache anyway


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """On a CPU, the operator has its fast kernel only without a mask."""
    is_plain = attn_mask is None and not (dropout_p or is_causal) and not isinstance(scale, Tensor)
    if not (is_plain and query.dtype == torch.float32 and query.shape == key.shape == value.shape):
        return None
    if query.shape[-2] < SHORTEST:
        return None
    # With the heads among the batch, the operator need not be told their number.
    heads = (tensor.flatten(0, -3) for tensor in (query, key, value))
    attended: Tensor = _Attention.apply(*heads, scale)
    return attended.reshape(query.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=scale)

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        options = {} if scale is None else {"scale_f": scale}
        attended = graph.op("com.microsoft::MultiHeadAttention", query, key, value, num_heads_i=1, **options)
        return attended.setType(query.type())
