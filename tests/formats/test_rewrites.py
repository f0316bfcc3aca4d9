"""Each rewrite, exported and run by ONNX Runtime at other sizes than its example's, against PyTorch on edge values."""

import io
import math

import onnxruntime
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from triton_builder.formats.rewrites import OnnxRewrites, inlined_autograd_functions

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -7.0, 3.0, -100.0, 100.0, 1e-20]


def edges(*shape):
    return torch.tensor(EDGES)[torch.randint(len(EDGES), shape)]


def integers(low, high, *shape):
    return torch.randint(low, high, shape)


def hiding(length):
    """An additive mask whose first query sees no key."""
    mask = torch.zeros(length, length).masked_fill(torch.rand(length, length) < 0.5, -math.inf)
    return mask.index_fill(0, torch.tensor(0), -math.inf)


def attend(x, mask):
    return functional.scaled_dot_product_attention(x, x, x, attn_mask=mask, scale=0.3)


CASES = {
    "atan2": (torch.atan2, lambda n: (edges(n, 9), edges(n, 9))),
    "integer floor division": (lambda a, b: a // b, lambda n: (integers(-9, 9, n), integers(0, 2, n) * 7 - 3)),
    "float floor division": (lambda a: a // 2, lambda n: (edges(n, 9),)),
    "floor division in place": (lambda a: a.clone().floor_divide_(4), lambda n: (integers(-9, 9, n),)),
    "integer remainder": (lambda a, b: a % b, lambda n: (integers(-9, 9, n), integers(0, 2, n) * 7 - 3)),
    "float remainder": (lambda a: a % 3, lambda n: (edges(n, 9),)),
    "logsigmoid": (functional.logsigmoid, lambda n: (edges(n, 9),)),
    "attention": (attend, lambda n: (torch.randn(2, 3, n, 4), hiding(n))),
    "attention with a bool mask": (attend, lambda n: (torch.randn(2, 3, n, 4), hiding(n) == 0)),
    "index_put": (
        lambda x, i, j, v: x.index_put((i, j), v, accumulate=True),
        lambda n: (edges(n, 3, 2), integers(-2, 2, n, 1), integers(-3, 3, 5), edges(n, 5, 2)),
    ),
    "index_put of one value, in place": (
        lambda x, i: x.clone().index_put_((i,), torch.tensor(1.0), accumulate=True),
        lambda n: (edges(n), integers(0, 3, n)),
    ),
    "index_add": (
        lambda x, i, v: x.index_add(-2, i, v, alpha=2),
        lambda n: (edges(2, 3, 4), integers(0, 3, n), edges(2, n, 4)),
    ),
    "searchsorted": (torch.searchsorted, lambda n: (edges(2, n).sort().values, edges(2, 9))),
    "searchsorted from the right": (
        lambda bounds, x: torch.searchsorted(bounds, x, side="right"),
        lambda n: (edges(n).sort().values, edges(2, 9)),
    ),
    "the top of a sort": (lambda x: x.sort(descending=True)[0][:, :5], lambda n: (torch.randn(n, 4000),)),
    "the start of an argsort": (lambda x: x.argsort(0)[:3], lambda n: (torch.randn(4000, n),)),
    "pixels": (lambda x: x.permute(2, 0, 1).flip(0)[:2] / 255, lambda n: (integers(0, 256, n, 4, 3).byte(),)),
    "pooling in 1d": (lambda x: functional.adaptive_avg_pool1d(x, 5), lambda n: (edges(2, 3, n),)),
    "pooling in 2d": (torch.nn.AdaptiveAvgPool2d((3, None)), lambda n: (edges(2, 3, n, n + 1),)),
    "pooling in 3d": (lambda x: functional.adaptive_avg_pool3d(x, 2), lambda n: (edges(1, 2, n, 3, n),)),
}


class Rewritten(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        with OnnxRewrites():
            return self.function(*tensors)


@pytest.mark.parametrize("name", CASES)
def test_the_exported_operator_gives_pytorchs_answers(name):
    function, draw = CASES[name]
    torch.manual_seed(0)
    example, graph = draw(6), io.BytesIO()
    axes = {f"x{index}": list(range(tensor.dim())) for index, tensor in enumerate(example)}
    torch.onnx.export(
        Rewritten(function), example, graph, dynamo=False, opset_version=18, input_names=list(axes), dynamic_axes=axes
    )
    session = onnxruntime.InferenceSession(graph.getvalue())
    for size in (3, 4, 6, 7, 11, 32):
        inputs = draw(size)
        (got,) = session.run(None, {name: tensor.numpy() for name, tensor in zip(axes, inputs, strict=True)})
        torch.testing.assert_close(torch.from_numpy(got), function(*inputs), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 9, 7), {"n_fft": 16, "hop_length": 4, "window": torch.hann_window(16)}),
        ((9, 7), {"n_fft": 16, "win_length": 11, "window": torch.hamming_window(11), "normalized": True}),
        ((2, 8, 5), {"n_fft": 15, "hop_length": 5, "window": torch.ones(15), "center": False}),
        ((2, 9, 7), {"n_fft": 16, "window": torch.hamming_window(16), "length": 19}),
        ((2, 9, 7), {"n_fft": 16, "window": torch.hamming_window(16), "length": 50}),
    ],
)
def test_istft_as_a_convolution(shape, options):
    spectrum = torch.randn(shape, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    with OnnxRewrites():
        got = torch.istft(spectrum, **options)
    torch.testing.assert_close(got, torch.istft(spectrum, **options), rtol=1e-4, atol=1e-5)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x / 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def test_autograd_functions_and_checkpointing_can_be_saved():
    def model(x):
        return checkpoint(torch.tanh, Doubled.apply(x), use_reentrant=True) + Halved.apply(x)

    with inlined_autograd_functions():
        saved = torch.jit.trace(model, torch.ones(2)).save_to_buffer()
    x = torch.linspace(-2, 2, 7)
    torch.testing.assert_close(torch.jit.load(io.BytesIO(saved))(x), model(x))
