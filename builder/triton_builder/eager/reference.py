"""Examples at given sizes, and eager PyTorch's answers to them."""

import functools
import logging
from collections.abc import Mapping
from typing import TypeVar

import torch

from triton_builder.cases import Array, Arrays, Case
from triton_builder.contract import Sizes, describe
from triton_builder.eager.call import Call
from triton_builder.eager.examples import examples_for
from triton_builder.eager.sources import load_source, select_module
from triton_builder.eager.user_code import reported_as
from triton_builder.errors import InputError, at, suggest
from triton_builder.spec.project import Project

log = logging.getLogger(__name__)

Key = TypeVar("Key")


class Reference:
    """The models of some sources, each source loaded once."""

    def __init__(self, project: Project, sources: tuple[str, ...], device: str) -> None:
        self._project = project
        self.device = device
        self.sources = {}
        for source in sources:
            log.info("%s: loading", source)
            self.sources[source] = load_source(project, source, device)
        self._examples = functools.cache(functools.partial(examples_for, project))
        self._calls: dict[str, Call] = {}
        self._producers = {producer for model in project.spec.models.values() for producer, _ in model.links.values()}
        self._produced: dict[object, Case] = {}

    def call(self, name: str) -> Call:
        if name not in self._calls:
            model = self._project.spec.models[name]
            self._calls[name] = Call(select_module(self.sources[model.source].module, model.module), model)
        return self._calls[name]

    def case(self, name: str, sizes: Sizes, draw: int = 0) -> Case:
        """The same arguments give the same case. Another `draw` gives other values."""
        sizes = self.nearest(name, {dim: sizes[dim] for dim in self._project.dims(name)})
        key = (name, draw, *sizes.items())
        if key in self._produced:
            return self._produced[key]
        inputs = self.inputs(name, sizes, draw)
        case = Case(sizes, inputs, self.run(name, inputs, sizes))
        if name in self._producers:
            self._produced[key] = case
        return case

    def nearest(self, name: str, sizes: Sizes) -> Sizes:
        """The closest sizes that the example files of a model and of its producers allow."""
        for model in self._project.lineage(name):
            sizes = self._examples(model).nearest(sizes)
        return sizes

    def stored_sizes(self, name: str) -> list[Sizes]:
        return [sizes for model in self._project.lineage(name) for sizes in self._examples(model).stored_sizes()]

    def inputs(self, name: str, sizes: Sizes, draw: int) -> Arrays:
        model, inputs = self._project.spec.models[name], self._examples(name).make(sizes, draw)
        for tensor, (producer, output) in model.links.items():
            with at(f"input '{tensor}' from {producer}"):
                outputs = self.case(producer, sizes, draw).outputs
                if output not in outputs:
                    raise InputError(f"there is no output '{output}'; {suggest(output, outputs)}")
            inputs[tensor] = outputs[output]
        return {tensor: inputs[tensor] for tensor in model.inputs}

    def run(self, name: str, inputs: Arrays, sizes: Sizes) -> Arrays:
        call = self.call(name)
        fix = "Make the inputs, their ranges and the dims describe only what the model accepts, or give it 'examples'."
        with reported_as(InputError, f"PyTorch itself fails at {describe(sizes)}", fix), torch.no_grad():
            return to_arrays(call(to_tensors(inputs, self.device)))


def to_tensors(arrays: Arrays, device: str) -> dict[str, torch.Tensor]:
    """Copies, because a model may write to its inputs."""
    return {name: torch.from_numpy(array.copy()).to(device) for name, array in arrays.items()}


def to_arrays(tensors: Mapping[Key, torch.Tensor]) -> dict[Key, Array]:
    """Copies, because a model may reuse the memory of its outputs."""
    widened = {name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor for name, tensor in tensors.items()}
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in widened.items()}
