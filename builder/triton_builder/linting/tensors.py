"""Triton's rules for the inputs and outputs of any config."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.linting.findings import Problem


def problems(config: pb.ModelConfig) -> Iterator[Problem]:
    if config.max_batch_size < 0:
        yield Problem("batch", "max_batch_size is negative", "0 turns batching off.", ("max_batch_size",))
    for side, tensors in (("input", config.input), ("output", config.output)):
        names = [tensor.name for tensor in tensors]
        for name in dict.fromkeys(name for name in names if names.count(name) > 1):
            yield Problem("tensor", f"the {side} '{name}' is listed twice", "Remove one.", (side, name))
        for tensor in tensors:
            for problem, fix in _faults(tensor, batches=config.max_batch_size > 0):
                yield Problem("tensor", f"the {side} '{tensor.name}' {problem}", fix, (side, tensor.name))


def optional_inputs(config: pb.ModelConfig) -> Iterator[Problem]:
    """Reports each optional input, for a back end that requires every input."""
    for tensor in [tensor for tensor in config.input if tensor.optional]:
        problem = f"'{tensor.name}' is optional, and this back end needs every input"
        fix = "Make it required, or build the model from a spec that gives it a 'default'."
        yield Problem("optional", problem, fix, (tensor.name, "optional"))


def _faults(tensor: pb.ModelInput, *, batches: bool) -> Iterator[tuple[str, str]]:
    if not tensor.name:
        yield "has no name", "Give it one."
    if tensor.data_type == pb.TYPE_INVALID:
        yield "has no data_type", "Give it one, such as TYPE_FP32."
    if not tensor.dims:
        yield "has no dims", "For one value in each row, write dims: [1] and reshape: {shape: []}."
    elif any(size < 1 and size != -1 for size in (*tensor.dims, *tensor.reshape.shape)):
        yield "has a size that is neither positive nor -1", "Write -1 for an axis that varies."
    elif tensor.HasField("reshape") and not tensor.reshape.shape and not batches:
        yield "is reshaped to a scalar, which Triton allows only with batching", "Remove the reshape."
    elif tensor.HasField("reshape") and _element_counts(tensor.dims) != _element_counts(tensor.reshape.shape):
        yield (
            f"cannot be reshaped from {list(tensor.dims)} to {list(tensor.reshape.shape)}",
            "Keep the number of elements.",
        )


def _element_counts(dims: Sequence[int]) -> list[int]:
    """Returns the number of elements before, between and after the axes that vary."""
    edges = [-1, *(index for index, size in enumerate(dims) if size == -1), len(dims)]
    return [math.prod(dims[start + 1 : end]) for start, end in itertools.pairwise(edges)]


def model_dims(tensor: pb.ModelInput | pb.ModelOutput) -> list[int]:
    """Returns the dims that the model sees, after any reshape."""
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def fit(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two shapes can be the same. -1 is any size."""
    return len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(one, other, strict=True))
