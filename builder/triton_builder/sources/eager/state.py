"""Converts a model's state between the module's form and the one that Triton holds."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from triton_builder.core.cases import Array
from triton_builder.core.contract import Sizes
from triton_builder.core.errors import InputError, at, suggest
from triton_builder.sources.eager.modules import attribute
from triton_builder.spec.schema import Model
from triton_builder.spec.state import Carried

Tensors = Mapping[str, torch.Tensor]


def as_served(array: Array, carried: Carried) -> Array:
    if carried.padded:
        array = np.pad(array, [(int(axis in carried.padded), 0) for axis in range(array.ndim)])
    return array[:, None] if carried.is_widened else array


def for_module(inputs: Tensors, state: Sequence[Carried]) -> dict[str, torch.Tensor]:
    inputs = dict(inputs)
    for carried in state:
        tensor = inputs[carried.input]
        for axis in carried.padded:
            tensor = tensor[(*[slice(None)] * axis, slice(1, None))]
        inputs[carried.input] = tensor[:, 0] if carried.is_widened else tensor
    return inputs


def from_module(outputs: Tensors, state: Sequence[Carried]) -> dict[str, torch.Tensor]:
    served = dict(outputs)
    for carried in state:
        if (tensor := outputs.get(carried.output)) is None:
            raise InputError(f"state: there is no output '{carried.output}'; {suggest(carried.output, outputs)}")
        if carried.padded:
            ends = [end for axis in reversed(range(tensor.dim())) for end in (int(axis in carried.padded), 0)]
            tensor = torch.nn.functional.pad(tensor, ends)
        served[carried.output] = tensor[:, None] if carried.is_widened else tensor
    names = {carried.output: carried.served_output for carried in state}
    return {names.get(name, name): tensor for name, tensor in served.items()}


def initial_value(module: torch.nn.Module, model: Model, carried: Carried, sizes: Sizes) -> Array:
    """Returns the state that a sequence starts with, as it is served."""
    declared, value = model.inputs[carried.input], model.state[carried.input].initial
    shape, dtype = declared.shape_at(sizes), np.dtype(declared.served_dtype)
    with at(f"state.{carried.input}.initial"):
        found: Any = functools.reduce(attribute, value.split("."), module) if isinstance(value, str) else value
        if isinstance(found, torch.Tensor):
            found = found.detach().cpu().numpy()
        elif isinstance(value, str):
            raise InputError(f"'{value}' is a {type(found).__name__}, not a tensor")
        if dtype.kind != "f" and not np.array_equal(np.asarray(found).astype(dtype), found):
            raise InputError(f"{value} does not fit {dtype}")
        try:
            array = np.broadcast_to(found, shape).astype(dtype)
        except ValueError:
            raise InputError(f"'{value}' has the shape {list(np.shape(found))}, which does not fit {shape}") from None
    axis = model.batch_axis.get(carried.input)
    return as_served(np.moveaxis(array, axis, 0).copy() if axis else array, carried)
