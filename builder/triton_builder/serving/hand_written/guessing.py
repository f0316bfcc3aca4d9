"""Guesses a request from a model's contract alone."""

import re

import numpy as np

from triton_builder.core.axes import shape_at
from triton_builder.core.cases import Array, Arrays, as_bytes
from triton_builder.core.contract import BATCH, Contract, Sizes, Tensor, corners
from triton_builder.serving.hand_written.described import LENGTH

TEXTS = (
    "The keeper lit the lamp at dusk.",
    "Fog came in before the last ship did.",
    "Who counts the boats?",
    "Nobody in the town below had ever slept so well.",
)
SAFE_IDS = 2  # every table has so many rows


def usual_sizes(contract: Contract) -> Sizes:
    return corners(contract.dims)[1]


def guessed_inputs(contract: Contract, sizes: Sizes, draw: int = 0, ids: int = SAFE_IDS) -> Arrays:
    """Optional inputs are left out, unless all are. Integers that may be indices are below `ids`."""
    generator = np.random.default_rng(draw)
    required = [tensor for tensor in contract.inputs if not tensor.optional] or contract.inputs[:1]
    return {tensor.name: _values(tensor, sizes, generator, ids) for tensor in required}


def _values(tensor: Tensor, sizes: Sizes, generator: np.random.Generator, ids: int) -> Array:
    shape = shape_at(tensor.shape, sizes)
    name = tensor.name.lower()
    if tensor.dtype == "string":
        shape = shape_at(tensor.shape, sizes | {LENGTH: 1})
        return as_bytes(generator.choice(TEXTS, shape).tolist())
    if "mask" in name:
        return np.full(shape, "pad" not in name, tensor.dtype)
    if tensor.dtype.startswith("float"):
        return generator.standard_normal(shape).astype(tensor.dtype)
    if re.search(r"(^|_)len(gth)?s?($|_)", name):
        return np.full(shape, sizes.get(LENGTH, 1)).astype(tensor.dtype)
    if tensor.dtype == "uint8":
        return generator.integers(0, 256, shape, np.uint8)
    is_sequence = len([axis for axis in tensor.shape if axis not in (BATCH, 1)]) > 0
    may_be_large = is_sequence and tensor.dtype != "bool" and not re.search("type|segment|position", name)
    return generator.integers(0, ids if may_be_large else SAFE_IDS, shape).astype(tensor.dtype)
