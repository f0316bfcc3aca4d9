"""Examples at given sizes, and eager PyTorch's answers to them."""

import logging
import zlib
from collections.abc import Mapping

import numpy as np
import torch

from triton_builder.cases import Array, Arrays, Case
from triton_builder.contract import Sizes, describe
from triton_builder.eager.call import Call
from triton_builder.eager.sources import load_source, select_module
from triton_builder.eager.user_code import reported_as
from triton_builder.errors import InputError, at, suggest
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Input

log = logging.getLogger(__name__)


class Reference:
    """The models of some sources, each source loaded once."""

    def __init__(self, project: Project, sources: tuple[str, ...], device: str) -> None:
        self._project = project
        self.device = device
        self._modules = {}
        for source in sources:
            log.info("%s: loading", source)
            self._modules[source] = load_source(project, source, device)
        self._calls: dict[str, Call] = {}
        self._producers = {producer for model in project.spec.models.values() for producer, _ in model.links.values()}
        self._produced: dict[object, Case] = {}

    def call(self, name: str) -> Call:
        if name not in self._calls:
            model = self._project.spec.models[name]
            self._calls[name] = Call(select_module(self._modules[model.source], model.module), model)
        return self._calls[name]

    def case(self, name: str, sizes: Sizes, draw: int = 0) -> Case:
        """The same arguments give the same case. Another `draw` gives other values."""
        sizes = {dim: sizes[dim] for dim in self._project.dims(name)}
        key = (name, draw, *sizes.items())
        if key in self._produced:
            return self._produced[key]
        inputs = self.inputs(name, sizes, draw)
        case = Case(sizes, inputs, self.run(name, inputs, sizes))
        if name in self._producers:
            self._produced[key] = case
        return case

    def inputs(self, name: str, sizes: Sizes, draw: int) -> Arrays:
        inputs = {}
        for tensor, declared in self._project.spec.models[name].inputs.items():
            if declared.link:
                producer, output = declared.link
                with at(f"input '{tensor}' from {producer}"):
                    outputs = self.case(producer, sizes, draw).outputs
                    if output not in outputs:
                        raise InputError(f"there is no output '{output}'; {suggest(output, outputs)}")
                inputs[tensor] = outputs[output]
            else:
                inputs[tensor] = _example(declared, sizes, [self._project.spec.seed, draw, zlib.crc32(tensor.encode())])
        return inputs

    def run(self, name: str, inputs: Arrays, sizes: Sizes) -> Arrays:
        call = self.call(name)
        fix = "Make the inputs, their ranges and the dims describe only what the model accepts."
        with reported_as(InputError, f"PyTorch itself fails at {describe(sizes)}", fix), torch.no_grad():
            return to_arrays(call(to_tensors(inputs, self.device)))


def to_tensors(arrays: Arrays, device: str) -> dict[str, torch.Tensor]:
    """Copies, because a model may write to its inputs."""
    return {name: torch.from_numpy(array.copy()).to(device) for name, array in arrays.items()}


def to_arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    """Copies, because a model may reuse the memory of its outputs."""
    widened = {name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor for name, tensor in tensors.items()}
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in widened.items()}


def _example(declared: Input, sizes: Sizes, seed: list[int]) -> Array:
    shape = [sizes[axis] if isinstance(axis, str) else axis for axis in declared.shape or ()]
    random, dtype = np.random.default_rng([*seed, *shape]), np.dtype(declared.dtype)
    if dtype.kind != "f":
        low, high = declared.range or (0, 1)
        values = random.integers(int(low), int(high), shape, endpoint=True)
        return np.asarray(values, dtype)
    if declared.range:
        return np.asarray(random.uniform(*declared.range, shape), dtype)
    return np.asarray(random.standard_normal(shape, np.float32), dtype)
