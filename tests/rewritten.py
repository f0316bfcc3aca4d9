"""Exports a function to ONNX with the rewrites applied."""

import io

import torch

from triton_builder.formats.rewrites import OnnxRewrites


class Rewritten(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        with OnnxRewrites():
            return self.function(*tensors)


def by_tracing(module, example, axes):
    graph = io.BytesIO()
    torch.onnx.export(module, example, graph, dynamo=False, opset_version=18, input_names=list(axes), dynamic_axes=axes)
    return graph.getvalue()


def by_dynamo(module, example, axes):
    shapes = (tuple(dict.fromkeys(dynamic, torch.export.Dim.AUTO) for dynamic in axes.values()),)
    options = {"verbose": False, "opset_version": 18, "input_names": list(axes), "dynamic_shapes": shapes}
    return torch.onnx.export(module.eval(), example, **options).model_proto.SerializeToString()
