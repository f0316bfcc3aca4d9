"""The inputs for which PyTorch promises no answer, and the differences that are known to remain."""

import itertools
import math

import torch

UNINITIALISED = ["empty_like", "new_empty", "new_empty_strided", "resize_", "resize_as_"]


def in_domain(sample, tensors):
    """Returns the nearest tensors for which PyTorch defines the result, and computes it in good time."""
    first, *others = tensors
    if sample.name == "bucketize":
        return [first, others[0].sort().values]
    if sample.name == "searchsorted":
        return [first.sort().values, *others] if sample.options.get("sorter") is None else sample.tensors
    if sample.name.startswith("_unsafe_masked_index"):  # it takes no negative index
        return [first, *sample.tensors[1:]]
    if sample.name == "linalg.eigvals":  # on an infinity, PyTorch's own kernel crashes the process
        return [first.clamp(min=-1e10)]
    if sample.name == "char" and first.is_floating_point():  # a cast to int8 is undefined outside its range
        return [first.clamp(-128, 127)]
    if "_polynomial_" in sample.name and others:  # PyTorch takes a step for each degree, so billions take hours
        return [first, others[0].clamp(max=20_000).to(others[0].dtype)]
    if sample.name == "unravel_index":
        return [first.abs()]
    if sample.name in ("bitwise_left_shift", "bitwise_right_shift") and others:
        return [first, others[0] % 63]
    if sample.name in ("topk", "sort", "argsort") and not sample.options.get("stable") and first.dtype != torch.bool:
        # Equal elements come in any order, so their ranks stand in for them.
        ranks = first.flatten().argsort(stable=True).argsort().reshape(first.shape)
        return [(ranks - first.numel() // 2).to(first.dtype)]
    return tensors


def always(sample, tensors):
    return True


def holds_infinity(sample, tensors):
    return any(tensor.isinf().any() for tensor in tensors)


def holds_nan(sample, tensors):
    return any(tensor.isnan().any() for tensor in tensors)


def has_an_empty_bag(sample, tensors):
    offsets = sample.options.get("offsets")
    if offsets is None:
        return False
    starts = tensors[2].tolist()
    ends = [] if sample.options.get("include_last_offset") else [len(tensors[1])]
    return any(start >= end for start, end in itertools.pairwise(starts + ends))


def has_a_point_on_an_integer(sample, tensors):
    (points,) = sample.answer(tensors)
    steps = len(points) - 1
    return not points.is_floating_point() and steps > 1 and math.gcd(int(points[-1] - points[0]), steps) > 1


def exceeds_a_double(sample, tensors):
    exact = sample.answer([tensor.double() if tensor.dtype == torch.int64 else tensor for tensor in tensors])
    return tensors[0].dtype == torch.int64 and bool((exact[0].abs() > 2**53).any())


def exceeds_a_float(sample, tensors):
    return any(one.dtype == torch.int64 and one.abs().max() > 2**24 for one in tensors)


CANCELLED_DISTANCES = "distances between large integers round in another order in single precision, and then cancel"

# Each has its routes, its operators, the inputs that show it, and its cause.
KNOWN = [
    (
        "trace dynamo",
        "pow __rpow__ prod masked.prod",
        exceeds_a_double,
        "ONNX Runtime multiplies integers as doubles, so a result above 2**53 is rounded and does not wrap around",
    ),
    (
        "trace dynamo",
        "masked.argmax masked.argmin",
        holds_nan,
        "ONNX Runtime's ArgMax and ArgMin pass over a NaN, which PyTorch chooses",
    ),
    (
        "trace",
        "nn.functional.embedding_bag",
        has_an_empty_bag,
        "the exporter reduces an empty bag to minus infinity or NaN, where PyTorch gives zeros",
    ),
    ("trace aoti", "nn.functional.triplet_margin_with_distance_loss", exceeds_a_float, CANCELLED_DISTANCES),
    ("aoti", "nn.functional.triplet_margin_loss", exceeds_a_float, CANCELLED_DISTANCES),
    (
        "trace dynamo",
        "linspace.tensor_overload",
        has_a_point_on_an_integer,
        "a point that falls on an integer is truncated to either side, by the last bit of the step",
    ),
    (
        "dynamo",
        "diagonal linalg.diagonal",
        holds_infinity,
        "the exporter multiplies by an identity matrix, so an infinity off the diagonal gives NaN",
    ),
    (
        "dynamo",
        "nn.functional.multilabel_margin_loss",
        lambda _, tensors: not tensors[0].dim(),
        "the exporter counts a loss for a scalar whose label is negative",
    ),
    (
        "dynamo",
        "native_batch_norm _native_batch_norm_legit",
        lambda sample, _: any(one is True for one in sample.args),
        "in training mode the exporter uses the running statistics; only the public batch_norm is refused",
    ),
    (
        "trace dynamo",
        "grid_sampler_2d grid_sampler_3d",
        lambda _, tensors: tensors[1].abs().max() > 1e8,
        "ONNX Runtime's pixel index overflows; only the public grid_sample is rewritten",
    ),
    (
        "dynamo",
        "special.xlog1py",
        lambda _, tensors: bool(((tensors[-1] != 0) & (tensors[-1].abs() < 1e-3)).any()),
        "ONNX has no log1p, and log(1 + y) loses the digits of a small y, which a large factor then shows",
    ),
    (
        "dynamo",
        "_upsample_bilinear2d_aa",
        always,
        "the exporter ignores scales and misaligns corners; only the public interpolate is rewritten",
    ),
]


def known_cause(route, sample, tensors):
    for routes, names, applies, cause in KNOWN:
        if route in routes.split() and sample.name in names.split() and applies(sample, tensors):
            return cause
    return None
