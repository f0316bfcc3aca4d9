"""Notes how a model looks its data up in tables. An ONNX graph no longer tells whether a negative index was allowed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from triton_builder.verification.traces.observation import Tables, TableShape
from triton_builder.verification.traces.taint import Taint, Taints, leaves

ALONG_A_DIM = {"gather", "index_select", "scatter", "scatter_add", "scatter_reduce"}  # take (table, dim, index)
SUBSCRIPTS = {"getitem", "setitem", "index_put", "take", "take_along_dim"}  # take (table, index)


def note_lookup(tables: Tables, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], taints: Taints) -> None:
    """Takes an operation on data."""
    if name in ("embedding", "embedding_bag"):
        weight = args[1] if len(args) > 1 else kwargs["weight"]
        tables.strict |= _shapes(weight, taints)
    elif name in ALONG_A_DIM and args:
        tables.strict |= _shapes(args[0], taints)
    elif name in SUBSCRIPTS and args:
        indices = [index for index in leaves([args[1:2], kwargs], torch.Tensor) if index.dtype != torch.bool]
        if any(Taint.DATA in taints[index] for index in indices):
            tables.wrapping |= _shapes(args[0], taints)


def note_embeddings(tables: Tables, module: torch.nn.Module) -> None:
    """Adds those inside TorchScript, whose operations are not seen."""
    for layer in module.modules():
        if getattr(layer, "original_name", None) in ("Embedding", "EmbeddingBag"):
            tables.strict.add(tuple(layer.weight.shape))  # type: ignore[arg-type]


def _shapes(table: torch.Tensor, taints: Taints) -> set[TableShape]:
    if taints[table]:
        return {None}
    shape = tuple(map(int, table.shape))
    # An exporter may or may not fold a table that is computed from weights into a constant.
    return {shape} if isinstance(table, torch.nn.Parameter) else {None, shape}
