"""Resizing, exported once and run by ONNX Runtime at each size of a range, against PyTorch's kernels."""

import itertools
import math

import onnx
import onnxruntime
import pytest
import tensorrt_rtx
import torch
from torch.nn import functional

from rewritten import Rewritten, by_dynamo, by_tracing
from triton_builder.formats.tensorrt.builder import compile_plan
from triton_builder.spec.schema import TensorRT

NEAREST = ["nearest", "nearest-exact"]


def numbered(*shape):
    """Each pixel has a value of its own."""
    return torch.arange(math.prod(shape)).float().reshape(shape)


def exported(function, example, export=by_tracing):
    axes = {f"x{index}": list(range(2, tensor.dim())) for index, tensor in enumerate(example)}
    return export(Rewritten(function), example, axes)


def assert_agrees(function, example, trials, export=by_tracing, atol=0):
    session = onnxruntime.InferenceSession(exported(function, example, export))
    for inputs in trials:
        (got,) = session.run(None, {f"x{index}": tensor.numpy() for index, tensor in enumerate(inputs)})
        want, shapes = function(*inputs), [tensor.shape for tensor in inputs]
        assert got.shape == want.shape, shapes
        assert abs(got - want.numpy()).max() <= atol, shapes


def to_the_size_of(mode, arrange=lambda x: x):
    return lambda x, other: functional.interpolate(arrange(x), other.shape[2:], mode=mode)


@pytest.mark.parametrize("mode", NEAREST)
@pytest.mark.parametrize(
    ("before", "after", "export"),
    [
        ((), (), by_tracing),
        ((3,), (60,), by_tracing),  # PyTorch changes its kernel halfway through the widths
        ((3,), (60,), by_dynamo),
        ((2, 3), (3, 2), by_tracing),
    ],
)
def test_the_nearest_pixels_for_another_tensors_size(mode, before, after, export):
    def draw(length, count):
        return numbered(1, 2, *before, length), torch.zeros(1, 1, *after, count)

    trials = itertools.starmap(draw, itertools.product([1, 2, 4, 14, 26, 30], range(1, 200)))
    assert_agrees(to_the_size_of(mode), draw(5, 7), trials, export)


@pytest.mark.parametrize("mode", NEAREST)
def test_the_nearest_pixels_with_channels_last(mode):
    def twice(x, other):
        taller = functional.interpolate(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2), (130, 2), mode=mode)
        wider = functional.interpolate(taller, other.shape[2:], mode=mode)
        return functional.interpolate(wider, scale_factor=1.01, mode=mode)

    trials = ((numbered(1, 4, 3, 5), torch.zeros(1, 1, 140, count)) for count in range(1, 130))
    assert_agrees(twice, (numbered(1, 4, 3, 5), torch.zeros(1, 1, 4, 7)), trials)


@pytest.mark.parametrize(
    ("resize", "rank", "export"),
    [
        (torch.nn.Upsample(64), 2, by_tracing),
        (lambda x: functional.upsample_nearest(x, 82), 1, by_tracing),
        (torch.nn.Upsample(scale_factor=0.7), 1, by_tracing),
        (torch.nn.Upsample(scale_factor=0.7), 2, by_dynamo),
        (torch.nn.Upsample(scale_factor=(1.01, 2.01)), 2, by_tracing),
        (torch.nn.Upsample(scale_factor=(2.1, 1.01)), 2, by_dynamo),
        (torch.nn.Upsample(scale_factor=1.3, recompute_scale_factor=True), 2, by_tracing),
        (torch.nn.Upsample(scale_factor=2**0.5, mode="nearest-exact"), 3, by_tracing),
        (torch.nn.Upsample(scale_factor=3, mode="nearest-exact"), 2, by_tracing),
        (torch.nn.Upsample(scale_factor=41), 1, by_tracing),
    ],
)
@pytest.mark.filterwarnings("ignore:.*upsample_nearest")
def test_the_nearest_pixels_for_a_fixed_size_or_factor(resize, rank, export):
    trials = ((numbered(1, 2, *[5] * (rank - 1), length),) for length in range(2, 400))
    assert_agrees(resize, (numbered(1, 2, *[6] * rank),), trials, export)


@pytest.mark.parametrize(
    ("options", "rank", "export"),
    [
        ({"mode": "linear", "scale_factor": 22050 / 16000}, 1, by_tracing),
        ({"mode": "linear", "scale_factor": 22050 / 16000}, 1, by_dynamo),
        ({"mode": "linear", "size": 9001}, 1, by_tracing),
        ({"mode": "linear", "size": 9001, "align_corners": True}, 1, by_tracing),
        ({"mode": "bilinear", "scale_factor": (1.1, 0.7)}, 2, by_tracing),
        ({"mode": "bicubic", "scale_factor": (1.1, 0.7)}, 2, by_tracing),
        ({"mode": "trilinear", "scale_factor": 0.7, "align_corners": True}, 3, by_tracing),
    ],
)
def test_blending_keeps_pytorchs_sizes_and_positions(options, rank, export):
    torch.manual_seed(0)
    trials = ((torch.randn(1, 2, *[5] * (rank - 1), length),) for length in [*range(2, 200), 11200, 31999])
    assert_agrees(torch.nn.Upsample(**options), (torch.randn(1, 2, *[6] * rank),), trials, export, atol=1e-4)


@pytest.mark.parametrize(("mode", "factor"), [("nearest", 2), ("nearest-exact", 3), ("bilinear", 0.5)])
def test_a_simple_factor_stays_one_resize(mode, factor):
    graph = exported(torch.nn.Upsample(scale_factor=factor, mode=mode), (numbered(1, 2, 6, 6),))
    assert {node.op_type for node in onnx.load_from_string(graph).graph.node} - {"Constant"} == {"Resize"}


def test_tensorrt_compiles_it(tmp_path):
    def resize(x):
        smaller = functional.interpolate(x, scale_factor=0.7, mode="nearest-exact")
        larger = functional.interpolate(smaller, scale_factor=1.3, mode="bilinear")
        return functional.interpolate(larger, x.shape[2:]) + x

    (tmp_path / "model.onnx").write_bytes(exported(resize, (numbered(1, 2, 16, 16),)))
    profile = {"x0": [[1, 2, 8, 8], [1, 2, 16, 16], [1, 2, 90, 200]]}
    assert compile_plan(
        tensorrt_rtx, tmp_path / "model.onnx", [profile], TensorRT(), tf32=False, timings=tmp_path / "timings"
    )
