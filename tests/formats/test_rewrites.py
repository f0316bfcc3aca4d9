"""Each rewrite, exported and run by ONNX Runtime at other sizes than its example's, against PyTorch on edge values."""

import functools
import io
import math
import operator

import onnxruntime
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rewritten import Rewritten, by_dynamo, by_tracing
from triton_builder.core.errors import CheckError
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


def masked(*shape):
    return edges(*shape).masked_fill(torch.rand(shape) < 0.3, -math.inf)


def divisors(*shape):
    return torch.tensor([0.1, -0.1, 3.0, -7.0, 2 * math.pi])[torch.randint(5, shape)]


def scattered(n):
    return edges(5, 2), integers(0, 5, n, 2), edges(n + 1, 3)


def in_every_way(reduce, reductions):
    return torch.stack([reduce(name, include_self=own) for name in reductions for own in (True, False)])


def attend_in_heads(x, is_padding):
    inner, outer = torch.eye(4).repeat(3, 1), torch.eye(4)
    options = {"training": False, "key_padding_mask": is_padding, "need_weights": False}
    return functional.multi_head_attention_forward(
        x, x, x, 4, 2, inner, None, None, None, False, 0.0, outer, None, **options
    )[0]


def attend(x, mask):
    return functional.scaled_dot_product_attention(x, x, x, attn_mask=mask, scale=0.3)


CASES = {
    "atan2": (torch.atan2, lambda n: (edges(n, 9), edges(n, 9))),
    "integer floor division": (lambda a, b: a // b, lambda n: (integers(-9, 9, n), integers(0, 2, n) * 7 - 3)),
    "float floor division": (lambda a: a // 2, lambda n: (edges(n, 9),)),
    "floor division in place": (lambda a: a.clone().floor_divide_(4), lambda n: (integers(-9, 9, n),)),
    "integer remainder": (lambda a, b: a % b, lambda n: (integers(-9, 9, n), integers(0, 2, n) * 7 - 3)),
    "float remainder": (lambda a: a % 3, lambda n: (edges(n, 9),)),
    "floor division by a fraction": (lambda a, b: a // b, lambda n: (edges(n, 9), divisors(n, 9))),
    # The clamp turns an infinity into a number to compare. The sum is never zero, for which the answer is NaN.
    "floor division by zero": (lambda a, b: ((a + 2) // b).clamp(-9, 9), lambda n: (edges(n, 9), edges(n, 9).round())),
    "floor division into millions": (lambda a: a // 0.1 % 2, lambda n: (torch.rand(n, 99) * 4e5 + 4.2e5,)),
    "the sign of a zero quotient": (lambda a, b: (a // b).signbit(), lambda n: (edges(n, 9), divisors(n, 9))),
    "floor division of a number": (lambda a: -7 // a, lambda n: (integers(1, 9, n),)),
    "floor division of a scalar": (lambda a: a[0] // 4, lambda n: (integers(0, 3, n) + 12 - 2 * n,)),
    "ceiling division of a size": (lambda a: a * -(-a.shape[0] // 4), lambda n: (edges(n),)),
    "floor division by a size": (lambda a: a // a.shape[0] + a % a.shape[0], lambda n: (edges(n, 9),)),
    "remainder after many turns": (lambda a, b: a % b, lambda n: (edges(n, 9) * 1e6, divisors(n, 9))),
    "truncating division": (lambda a: a.div(-3e-20, rounding_mode="trunc"), lambda n: (edges(n, 9),)),
    "right shift": (lambda a: a >> 28, lambda n: (integers(-(2**31), 2**31, n, 9).int(),)),
    "right shift by a tensor": (lambda a, b: a >> b, lambda n: (integers(-99, 99, n, 9), integers(0, 63, n, 9))),
    "integer power": (lambda a, b: a**b, lambda n: (integers(-99, 99, n, 9), integers(-2, 7, n, 9))),
    "integer division": (
        lambda a, b: torch.stack([a // b, a.div(b, rounding_mode="floor"), a.div(b, rounding_mode="trunc")]) % 1000,
        lambda n: (integers(-(2**40), 2**40, n), integers(0, 2, n) * 10 - 3),
    ),
    "logaddexp": (lambda a, b: a.logaddexp(b) + a.logaddexp2(b), lambda n: (masked(n, 9) * 9, masked(n, 9) * 9)),
    "isclose": (torch.isclose, lambda n: (masked(n, 30), masked(n, 30))),
    "softplus": (lambda x: functional.softplus(x, 3, 0.2), lambda n: (edges(n, 9),)),
    "addcmul": (lambda a: a.addcmul(a, a, value=3), lambda n: (integers(-9999, 9999, n),)),
    "linspace": (lambda x: torch.linspace(-1, 2, x.shape[0] - 2), lambda n: (edges(n),)),
    "integer linspace": (lambda x: torch.linspace(0, 100, x.shape[0], dtype=torch.long), lambda n: (edges(n),)),
    "log10 and nan_to_num of a scalar": (lambda x: x[0].log10().nan_to_num(), lambda n: (edges(n),)),
    "logit of integers": (lambda a: a.logit(0.2), lambda n: (integers(0, 2, n),)),
    "data": (lambda x: x.data + x, lambda n: (edges(n),)),
    "negative indices": (
        lambda x, i: x[torch.arange(x.shape[0]), i],
        lambda n: (torch.randn(n, n + 1, 2), integers(-3, 3, n)),
    ),
    "negative indices among others": (
        lambda x, i: x[None, ..., [0, 1, -1], :, i],
        lambda n: (torch.randn(2, n, 4, n + 1), integers(-3, 3, 3)),
    ),
    "narrow": (lambda x: x.narrow(0, -2, 2), lambda n: (edges(n, 9),)),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, dim=-1), lambda n: (edges(2, n, 3),)),
    "diagonal": (lambda x: x.diagonal(1, 2, 0), lambda n: (masked(n, 2, 5),)),
    "diagonal of integers": (lambda a: a.diagonal(-2), lambda n: (integers(0, 2**40, n, 5),)),
    "unique": (lambda x: x.unique(sorted=False), lambda n: (integers(-9, 9, n, 9),)),
    "the inverse of unique": (lambda x: x.unique(return_inverse=True)[1], lambda n: (integers(-9, 9, n, 9),)),
    "any": (lambda x: x.any(-1), lambda n: (edges(9 * n, 2),)),
    "logsumexp": (lambda x: x.logsumexp(axis=(0, 2)), lambda n: (masked(2, 9 * n, 1) * 200,)),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), lambda n: (masked(n, 9) * 9,)),
    "the norm of all axes": (lambda x: torch.linalg.norm(x, keepdim=True), lambda n: (edges(n, 9),)),
    "cosine_similarity": (functional.cosine_similarity, lambda n: (edges(n, 4) * 1e-7, edges(n, 1) * 1e-5)),
    "pairwise_distance": (lambda a, b: functional.pairwise_distance(a, b, 1), lambda n: (edges(n, 4), edges(n, 4))),
    "cdist": (lambda a, b: torch.cdist(a, b, 1) + torch.cdist(a, b, math.inf), lambda n: (edges(n, 4), edges(5, 4))),
    "grid_sample": (
        lambda x, grid: functional.grid_sample(x, grid, padding_mode="border", align_corners=True),
        lambda n: (edges(1, 2, n, n), edges(1, n, 3, 2) * 3e9),
    ),
    "binary cross entropy": (
        lambda x, y: functional.binary_cross_entropy_with_logits(x, y, pos_weight=y + 1, reduction="none"),
        lambda n: (edges(n, 9), torch.rand(n, 9)),
    ),
    "multilabel soft margin": (functional.multilabel_soft_margin_loss, lambda n: (edges(n, 9), torch.rand(n, 9))),
    "multi-head attention": (attend_in_heads, lambda _: (torch.randn(6, 6, 4), hiding(6) != 0)),  # it freezes sizes
    "pooling without a batch": (lambda x: functional.adaptive_avg_pool2d(x, 1), lambda n: (edges(2, n, n),)),
    "max pooling without a batch": (lambda x: functional.adaptive_max_pool2d(x, 1), lambda n: (edges(2, n, n),)),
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
    "scattered means": (
        lambda x, i, v: x.scatter_reduce(0, i, v, "mean") + x.scatter_reduce(0, i, v, "mean", include_self=False),
        lambda n: (edges(5, 2), integers(0, 5, n, 2), edges(n, 2)),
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
    "max pooling in 1d": (lambda x: functional.adaptive_max_pool1d(x, 5), lambda n: (masked(2, 3, n),)),
    "max pooling in 2d": (torch.nn.AdaptiveMaxPool2d((3, None)), lambda n: (torch.randn(2, 3, n, n + 1),)),
    "max pooling in 3d": (lambda x: functional.adaptive_max_pool3d(x, 4), lambda n: (torch.randn(2, n, 3, n),)),
    "the indices of max pooling": (
        lambda x: functional.adaptive_max_pool2d(x, (2, 3), return_indices=True)[1],
        lambda n: (edges(2, 3, n, n + 1),),
    ),
    "windows without a batch": (
        lambda x: functional.max_pool2d(x, 2) + functional.avg_pool2d(x, 2),
        lambda n: (edges(2, n, n),),
    ),
    "resizing by area": (
        lambda x: functional.interpolate(x, scale_factor=(0.5, 0.7), mode="area"),
        lambda n: (edges(1, 2, n, n + 1),),
    ),
    "all": (lambda x: x.all(-1), lambda n: (edges(9 * n, 2),)),
    "count_nonzero": (lambda x: x.count_nonzero(1) + x.count_nonzero(), lambda n: (edges(n, 9),)),
    "left shift in place": (lambda a: operator.ilshift(a.clone(), 3), lambda n: (integers(-99, 99, n, 9),)),
    "right shift of a number": (lambda a: -1000 >> a, lambda n: (integers(0, 55, n, 9),)),
    "copysign": (lambda a, b: 1 / a.copysign(b), lambda n: (edges(n, 9), edges(n, 9))),
    "addcmul in place": (lambda a: a.clone().addcmul_(a, a, value=3), lambda n: (integers(-9999, 9999, n),)),
    "addcdiv": (lambda a, b: a.addcdiv(a, b, value=3), lambda n: (edges(n, 9), divisors(n, 9))),
    "a scalar in place": (lambda x: x[0].clone().log10_().nan_to_num_(), lambda n: (edges(n),)),
    "logspace": (lambda x: torch.logspace(-1, 2, x.shape[0] - 2), lambda n: (edges(n),)),
    "integer logspace": (
        lambda x: torch.logspace(0, x.shape[0] - 1, x.shape[0], base=2, dtype=torch.long),
        lambda n: (edges(n),),
    ),
    "searchsorted with options": (
        lambda bounds, x: torch.searchsorted(bounds, x, sorter=bounds.argsort(), out_int32=True),
        lambda n: (edges(n), edges(2, 9)),
    ),
    "searchsorted for a number": (lambda x: torch.searchsorted(x, 0.5), lambda n: (edges(n).sort().values,)),
    "index_put at a mask": (
        lambda x: x.index_put((x > 0,), torch.tensor(2.0), accumulate=True),
        lambda n: (edges(n, 9),),
    ),
    "put": (lambda x, i, v: x.put(i, v, accumulate=True), lambda n: (edges(2, 3), integers(-6, 6, n), edges(n))),
    "index_reduce": (
        lambda x, i, v: in_every_way(functools.partial(x.index_reduce, 0, i, v), ["mean", "amax"]),
        lambda n: (edges(5, 2), integers(0, 5, n), edges(n, 2)),
    ),
    "scatter_reduce": (
        lambda x, i, v: in_every_way(
            functools.partial(x.scatter_reduce, 0, i, v[:-1, :2].sin()), ["sum", "prod", "amin"]
        ),
        scattered,
    ),
    "scatter with reduce": (
        lambda x, i, v: x.scatter(0, i, v, reduce="add").scatter_(0, i, 0.5, reduce="multiply"),
        scattered,
    ),
    "narrow_copy": (lambda x: x.narrow_copy(0, -2, 2), lambda n: (edges(n, 9),)),
    "a long roll": (lambda x: x.roll((5, -11), (0, -1)).roll(40), lambda n: (torch.randn(n, 9),)),
    "a roll by a size": (lambda x: x.roll(x.shape[0] // 2, 0), lambda n: (torch.randn(n, 9),)),
    "diag and trace": (lambda x: torch.cat([x.diag(1), x.trace()[None]]), lambda n: (masked(n, 9),)),
    "linalg.diagonal": (torch.linalg.diagonal, lambda n: (masked(2, n, 5),)),
    "the other spellings of a norm": (
        lambda x: torch.cat([x.norm(1, keepdim=True), torch.linalg.vector_norm(x=x, keepdim=True)], 1),
        lambda n: (edges(n, 9),),
    ),
    "dist": (lambda a, b: a.dist(b, 1), lambda n: (edges(n, 4), edges(n, 4))),
}
# That exporter is slower, so it takes the rewrites that are there for its own faults or that handle its sizes.
SHARED = ["floor division by a size", "integer division", "integer power", "linspace", "logaddexp", "isclose"]
SHARED += ["max pooling in 3d", "the indices of max pooling", "resizing by area", "logspace", "integer logspace"]
SHARED += ["right shift by a tensor", "a roll by a size", "diag and trace", "the other spellings of a norm"]
SHARED += ["index_reduce", "scatter with reduce", "floor division by zero"]
DYNAMO_CASES = {name: CASES[name] for name in SHARED} | {
    "an epsilon": (lambda x: (x.abs() + 1e-9).log() + functional.rms_norm(x, (1,), eps=1e-8), lambda n: (edges(n, 1),)),
    "signbit and angle": (lambda x: x.signbit() + x.long().angle(), lambda n: (edges(n, 9),)),
    "the angle of a complex number": (lambda a, b: torch.complex(a, b).angle(), lambda n: (edges(n, 9), edges(n, 9))),
    "left shift by a tensor": (lambda a, b: a << b, lambda n: (integers(-99, 99, n, 9), integers(0, 55, n, 9))),
    "shifted bytes": (lambda a: torch.stack([a << 3, a >> 3]), lambda n: (integers(0, 256, n, 9).byte(),)),
    "bucketize": (torch.bucketize, lambda n: (edges(n, 9), edges(n).sort().values)),
    "scatter_add from a larger source": (lambda x, i, v: x.scatter_add(0, i, v), scattered),
    "antialiasing by a factor": (
        lambda x: functional.interpolate(x, scale_factor=(0.7, 1.5), mode="bicubic", antialias=True),
        lambda n: (torch.randn(1, 2, n, n + 1),),
    ),
    "antialiasing between corners": (
        lambda x: functional.interpolate(x, (5, 2), mode="bilinear", antialias=True, align_corners=True),
        lambda n: (torch.randn(1, 2, n, n + 1),),
    ),
}


@pytest.mark.parametrize(
    ("name", "export"), [*((name, by_tracing) for name in CASES), *((name, by_dynamo) for name in DYNAMO_CASES)]
)
def test_the_exported_operator_gives_pytorchs_answers(name, export):
    function, draw = (CASES | DYNAMO_CASES)[name]
    torch.manual_seed(0)
    example = draw(6)
    axes = {f"x{index}": list(range(tensor.dim())) for index, tensor in enumerate(example)}
    session = onnxruntime.InferenceSession(export(Rewritten(function), example, axes))
    for size in (3, 4, 6, 7, 11, 32):
        inputs = draw(size)
        (got,) = session.run(None, {name: tensor.numpy() for name, tensor in zip(axes, inputs, strict=True)})
        torch.testing.assert_close(torch.from_numpy(got), function(*inputs), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: functional.avg_pool2d(x, 2, divisor_override=3), "avg_pool"),
        (torch.nn.AvgPool2d(2, divisor_override=3), "avg_pool"),
        (lambda x: functional.embedding(torch.tensor([0]), x[0], max_norm=1.0), "embedding"),
        (lambda x: functional.embedding_bag(torch.tensor([[0]]), x[0], padding_idx=-1), "embedding_bag"),
        (lambda x: x.var(1, correction=0.5), "var"),
        (lambda x: x.std(dim=None, keepdim=True), "std"),
        (lambda x: functional.pad(x, (-1, 1), "circular"), "pad"),
    ],
)
def test_a_call_that_would_export_wrongly_is_refused(function, name):
    with pytest.raises(CheckError, match=f"wrong answers for .*{name}"):
        torch.onnx.export(Rewritten(function), (torch.ones(2, 4, 4),), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize(
    ("function", "name"),
    [(torch.nn.BatchNorm1d(4), "batch_norm"), (torch.special.log_ndtr, "log_ndtr"), (torch.special.erfcx, "erfcx")],
)
def test_a_call_that_dynamo_would_export_wrongly_is_refused(function, name):
    with pytest.raises(CheckError, match=f"wrong answers for {name}"):
        torch.export.export(Rewritten(function), (torch.ones(2, 4),))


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
