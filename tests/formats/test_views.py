"""Writes in place through views, traced to ONNX and run at other sizes than the example's, against PyTorch."""

import contextlib
import io
import random
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

from triton_builder.core.errors import CheckError
from triton_builder.formats.rewrites import OnnxRewrites

# Each keeps three axes, and is a view at every size.
VIEWS = [
    "{}[1:]",
    "{}[:, :-1]",
    "{}[..., ::2]",
    "{}[:, :2]",
    "{}[:, 2:]",
    "{}[:, -2:]",
    "{0}[:, : {0}.shape[1] // 2 + 1]",
    "{}[-1][None]",
    "{}[:, None, 0]",
    "{}[...]",
    "{}.select(2, 0).unsqueeze(0)",
    "{}.transpose(0, 2)",
    "{}.transpose(-1, -2)",
    "{}.permute(1, 2, 0)",
    "{}.narrow(1, 0, 1)",
    "{0}.split([1, {0}.shape[2] - 1], 2)[1]",
    "{}.detach()",
    "{}.data",
    "{}[:].unsqueeze_(0).transpose_(0, 1)[0]",
]
WRITES = [
    "{}.add_(1)",
    "{} *= 2",
    "{}.zero_()",
    "{}.fill_(3)",
    "{}.clamp_(min=-0.5)",
    "{0}.masked_fill_({0} > 0.5, -1)",
    "{0}.copy_({0}.flip(1))",
    "functional.relu({}, inplace=True)",
    "{}[:, 0] = 5",
    "{}[...] = 7",
    "{}[:, None, -1] = 6",
    "{}[:, 0] += 1",
    "{}[0][:1] -= 2",
    "{}[0].copy_(x[0, 0, 0])",
    "{0}[{0} < 0] = 4",
    "{0}[..., :1] = {0}.sum(-1, keepdim=True)",
    "torch.neg({0} + 1, out={0})",
]


class Exported(torch.nn.Module):
    def __init__(self, function, rewrites):
        super().__init__()
        self.function, self.rewrites = function, rewrites

    def forward(self, x):
        with self.rewrites():
            return self.function(x)


def program(*lines):
    scope = {"torch": torch, "functional": functional}
    exec("\n    ".join(["def function(x):", "y = x * 1", *lines]), scope)
    return scope["function"]


def export(function, rewrites=OnnxRewrites):
    graph, options = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": [0, 1, 2]}}
    module = Exported(function, rewrites)
    torch.onnx.export(module, (torch.randn(6, 8, 10),), graph, dynamo=False, opset_version=18, **options)
    return graph.getvalue()


def check(*lines):
    torch.manual_seed(0)
    function = program(*lines)
    session = onnxruntime.InferenceSession(export(function))
    for shape in [(6, 8, 10), (9, 7, 12), (7, 12, 8)]:
        x = torch.randn(shape)
        got = [torch.from_numpy(array) for array in session.run(None, {"x": x.numpy()})]
        torch.testing.assert_close(got, list(function(x)), msg=lambda text: "\n".join([*lines, text]))


@pytest.mark.parametrize("seed", range(40))
def test_random_views_and_writes(seed):
    draw, depths, lines = random.Random(seed), {"y": 0, "flat": 1}, ["flat = y.view(y.shape[1], -1, y.shape[2])"]
    for step in range(8):
        if step < 2 or draw.random() < 0.4:
            parent = draw.choice([name for name, depth in depths.items() if depth < 2])
            lines.append(f"v{step} = {draw.choice(VIEWS).format(parent)}")
            depths[f"v{step}"] = depths[parent] + 1
        else:
            lines.append(draw.choice(WRITES).format(draw.choice(list(depths))))
            lines.append(f"seen = seen + {draw.choice(list(depths))}.amax()")
    check("seen = x.amax()", *lines, f"return seen, {', '.join(depths)}")


@pytest.mark.parametrize(
    "lines",
    [
        "y.view(-1, 2).masked_fill_((x > 0).view(-1, 2), 0); return y,",
        "layer = y[:, 1]; layer[:, :2] = x[:, 0, -2:]; return y,",
        "y[:, :, 0][:, :2].copy_(x[:, :2, 1]); return y,",
        "y.view(-1)[(x > 0).view(-1)] = 0; return y,",
        "column = y[:, 0]; column.mul_(2); return y,",
        "y.flatten(1).index_add_(1, torch.tensor([0, 0]), x[:, 0, :2]); return y,",
        "for row in y[:2].unbind(): row.sub_(row.amax()); return y,",
        "y[0].diagonal().zero_(); return y,",
        "y[torch.tensor([0, 2]), None] = x[:2, None, :1]; return y,",
        "a, b = y.chunk(2, 2); a.neg_(); b += a; a *= b; return y, a, b",
        "head, tail = y[:, :4], y[:, -4:]; head += 1; return tail,",
        "start = x.shape[1] - 3; tail = y[:, start:]; start += 1; tail += 1; return y,",
        "row = y[0]; y.unsqueeze_(0); row += 1; y *= 2; return y, row",
        "mask = x > 0; mask.permute(2, 0, 1)[0].fill_(True); return mask,",
        "torch.einsum('abc->cab', y)[1:].zero_(); return y,",
    ],
)
def test_a_write_reaches_every_alias(lines):
    check(*lines.split("; "))


@pytest.mark.parametrize(
    "lines",
    [
        "return y.view(-1, x.shape[2]).t()[1:] + 1",
        "y[:, 0] += 1; return y",
        "y[:, 1:] = x[:, :-1]; return y",
        "z = y.permute(2, 0, 1); z.relu_(); return z",
        "q, k = y.chunk(2, -1); q *= 2; return q @ k.transpose(-1, -2)",
        "q, k = y[..., :4], y[..., 4:8]; q *= 2; return q @ k.transpose(-1, -2)",
        "q, k = y[0], y[1]; q *= 2; return q @ k.transpose(-1, -2)",
    ],
)
def test_a_graph_that_was_right_gains_no_operator(lines):
    function = program(*lines.split("; "))
    rewritten, plain = (
        Counter(node.op_type for node in onnx.load_from_string(export(function, rewrites)).graph.node)
        for rewrites in (OnnxRewrites, contextlib.nullcontext)
    )
    assert rewritten <= plain


@pytest.mark.parametrize("view", ["expand(2, -1, -1, -1)", "unfold(1, 3, 1)", "view(torch.int32)"])
def test_a_write_that_has_no_single_place_is_refused(view):
    with pytest.raises(CheckError, match=f"write in place to the result of {view.partition('(')[0]}"):
        export(program(f"y.{view}[0].zero_()", "return y"))
