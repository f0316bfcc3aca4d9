"""Builds guards of frozen values into an ONNX graph."""

from collections.abc import Mapping, Sequence

import onnx
import torch

from triton_builder.formats.guard_tracing import Guarding
from triton_builder.formats.onnx.nodes import Nodes, rename
from triton_builder.sources.checkpoints.onnx_file import opset_of
from triton_builder.verification.traces.conversions import Key

CONDITIONS = "guards/conditions"


class WithConditions(torch.nn.Module):
    """Returns the module's outputs, and then one with the condition of each guard."""

    def __init__(self, module: torch.nn.Module, guards: Mapping[Key, str]) -> None:
        super().__init__()
        self.module, self._guards, self.training = module, guards, False
        self.messages: list[str] = []

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found: list[tuple[torch.Tensor, str]] = []
        with Guarding(self._guards, lambda holds, message: found.append((holds, message))):
            outputs = self.module(*tensors)
        self.messages = [message for _, message in found]
        conditions = torch.stack([*(holds.long() for holds, _ in found), torch.tensor(1, device=tensors[0].device)])
        return *(outputs if isinstance(outputs, tuple) else [outputs]), conditions


def enforce(model: onnx.ModelProto, messages: Sequence[str]) -> None:
    """Turns the output of conditions into nodes that fail with these messages."""
    graph, nodes = model.graph, Nodes("guards", opset_of(model))
    passed = nodes.constant([0])
    for index, message in enumerate(messages):
        holds = nodes.add("Gather", CONDITIONS, nodes.constant(index))
        passed = nodes.fail_unless_zero(nodes.add("Sub", nodes.constant(1), holds), message, after=passed)
    del graph.output[-1]
    # Every output is broadcast to [1], which changes nothing, so that no optimizer drops the guards.
    one = nodes.add("Add", passed, nodes.constant([1]))
    inner = {output.name: f"guards/before/{output.name}" for output in graph.output}
    rename(graph, inner)
    for name, before in inner.items():
        nodes.add("Expand", before, one, output=name)
    graph.node.extend(nodes.take())
