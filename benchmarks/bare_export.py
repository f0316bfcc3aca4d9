"""The yardstick: import, load, export to ONNX. It checks nothing."""

import sys

import torch
from transformers import AutoModel


class Pooled(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        mask = attention_mask[..., None]
        return (self.model(input_ids, attention_mask).last_hidden_state * mask).sum(1) / mask.sum(1)


names = ["input_ids", "attention_mask"]
example = tuple(torch.ones(2, 32, dtype=torch.int64) for _ in names)
axes = {name: {0: "batch", 1: "tokens"} for name in names}
torch.onnx.export(Pooled(sys.argv[1]).eval(), example, "bare.onnx", input_names=names, dynamic_axes=axes, dynamo=False)
