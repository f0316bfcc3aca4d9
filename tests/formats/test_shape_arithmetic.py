"""Taking the shape arithmetic out of a traced graph."""

import collections

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from triton_builder.formats.onnx.shape_arithmetic import simplify_shapes


class Layers(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        for _ in range(3):
            x = self.layer(x).sin()
        return x


def split_heads(x):
    heads = x.view(x.shape[0], x.shape[1], 2, x.shape[2] // 2).cumsum(-1)
    return heads.reshape(*heads.shape[:2], 8)


def swap_axes(x):
    """The sizes are the input's own, but not in their places."""
    return x.reshape(x.shape[1], x.shape[0], x.shape[-1])


def through_a_matrix(x):
    return x.reshape(-1, x.shape[-1]).cumsum(0).reshape(x.shape[0], x.shape[1], 8)


def grow(x):
    longer = torch.cat([x, x], 1)
    return longer.reshape(x.shape[0], longer.shape[1], 8) * x.shape[1]


def simplified(layer, path):
    axes = {"x": {0: "batch", 1: "tokens"}}
    torch.onnx.export(Layers(layer), torch.zeros(2, 3, 8), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    simplify_shapes(model := onnx.load(path))
    return model


@pytest.mark.parametrize("layer", [split_heads, swap_axes, through_a_matrix, grow])
def test_the_answers_stay_at_every_size(tmp_path, layer):
    session = onnxruntime.InferenceSession(simplified(layer, tmp_path / "model.onnx").SerializeToString())
    for sizes in ([1, 1], [2, 3], [3, 2], [1, 5], [4, 4]):
        x = torch.randn(*sizes, 8, generator=torch.Generator().manual_seed(0))
        np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], Layers(layer)(x), atol=1e-4, strict=True)


def test_each_size_is_read_once(tmp_path):
    counts = collections.Counter(node.op_type for node in simplified(swap_axes, tmp_path / "model.onnx").graph.node)
    assert (counts["Reshape"], counts["Shape"]) == (3, 2)


def test_a_reshape_that_keeps_the_axes_which_vary_reads_none(tmp_path):
    model = simplified(lambda x: x.view(*x.shape[:2], 2, 4).cumsum(-1).view(*x.shape), tmp_path / "model.onnx")
    assert {node.op_type for node in model.graph.node} <= {"Constant", "Reshape", "CumSum", "Sin"}
