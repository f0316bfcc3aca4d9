"""Builds guards into an ONNX graph, which has no operator that raises an error."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from triton_builder.formats.guards import Guarding
from triton_builder.verification.conversions import Key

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


def enforce(graph: onnx.GraphProto, messages: Sequence[str]) -> None:
    """Turns the output of conditions into nodes that fail, each named after its error: ONNX Runtime quotes the name.

    Each reshapes one element to one or to two. Unlike a bad index, that fails on a GPU too.
    """
    constants = {"one": [1], "two": [2]} | {f"index{index}": [index] for index in range(len(messages))}
    graph.initializer.extend(
        numpy_helper.from_array(np.array(value, np.int64), f"guards/{name}") for name, value in constants.items()
    )
    one, nodes = "guards/one", []
    for index, message in enumerate(messages):
        holds, shape, passed = (f"guards/{name}{index}" for name in ("holds", "shape", "passed"))
        nodes += [
            helper.make_node("Gather", [CONDITIONS, f"guards/index{index}"], [holds]),
            helper.make_node("Sub", ["guards/two", holds], [shape]),
            helper.make_node("Reshape", [one, shape], [passed], name=f"guard {index}: {message}"),
        ]
        one = passed
    del graph.output[-1]
    # Every output is broadcast to that shape, which changes nothing, so that no optimizer drops the guards.
    inner = {output.name: f"guards/before/{output.name}" for output in graph.output}
    _rename(graph, inner)
    graph.node.extend([*nodes, *(helper.make_node("Expand", [before, one], [name]) for name, before in inner.items())])


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)
