"""Makes example inputs at given sizes, and computes eager PyTorch's answers to them."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from triton_builder.core.axes import is_derived
from triton_builder.core.cases import Arrays, Case
from triton_builder.core.contract import Dim, Sizes, corners, describe, within_budget
from triton_builder.core.errors import InputError, at, suggest
from triton_builder.core.runner import Runner
from triton_builder.sources.eager.call import Call
from triton_builder.sources.eager.device import use_exact_fp32
from triton_builder.sources.eager.examples import FIRST_STRING_DRAW, examples_for
from triton_builder.sources.eager.modules import find_callable, ready, select_module
from triton_builder.sources.eager.noise import generator_state
from triton_builder.sources.eager.shared_answers import SharedAnswers
from triton_builder.sources.eager.state import initial_value
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.loading import load_source
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Model

log = logging.getLogger(__name__)


# Given a model's name and the function that answers its calls to other models, loads the user's code for it.
LoadCode = Callable[[str, Callable[[str, Arrays, Sizes], list[Arrays]]], Runner]


class Reference:
    """Runs the models of some sources, loading each source once."""

    def __init__(self, project: Project, sources: tuple[str, ...], device: str, load_code: LoadCode) -> None:
        self._project = project
        self.python_model = functools.cache(lambda name: load_code(name, self._responses))
        self.device = device
        self.sources = {}
        for source in sources:
            log.info("%s: loading", source)
            self.sources[source] = load_source(project, source, device)
        use_exact_fp32()  # only now, since a factory may have switched TF32 on
        self._examples = functools.cache(functools.partial(examples_for, project))
        self._shared = SharedAnswers(project, device)
        self._calls: dict[str, Call] = {}
        self._producers = {producer for model in project.spec.models.values() for producer, _ in model.links.values()}
        self._produced: dict[object, Case] = {}

    def call(self, name: str) -> Call:
        if name not in self._calls:
            model = self._project.spec.models[name]
            module = select_module(self.sources[str(model.source)].module, model.module)
            self._calls[name] = Call(module, model, self._project.state(name))
        return self._calls[name]

    def prepared(self, name: str) -> Call:
        """Returns the call to export, with the adapter merged and after the `prepare` hook.

        Both work on a copy, so the reference answers remain the unchanged module's.
        """
        model, call = self._project.spec.models[name], self.call(name)
        with reported_as(InputError, "its module cannot be copied"):
            module = copy.deepcopy(call.module)
        if self._project.spec.sources[str(model.source)].adapter:
            from triton_builder.sources.huggingface.adapters import merge_adapter

            merge_adapter(module)
        with at("prepare"):
            if model.prepare:
                hook = find_callable(self._project.folder, model.prepare)
                with reported_as(InputError, f"{model.prepare} failed"):
                    result = hook(module)
                if not isinstance(module := module if result is None else result, torch.nn.Module):
                    raise InputError(
                        f"{model.prepare} returned a {type(result).__name__}, not a torch.nn.Module or None"
                    )
            prepared = Call(ready(module), model, call.state)
        prepared.noise_seed = call.noise_seed
        return prepared

    def string_runs(self, name: str) -> list[tuple[Sizes, int]]:
        """Returns the sizes and draw that run each string in `values` alone.

        A batch's padding would hide short ones.
        """
        models = (self._project.spec.models[model] for model in self._project.lineage(name))
        count = max(len(tensor.values) for model in models for tensor in model.inputs.values())
        return [(corners(self._project.dims(name))[0], FIRST_STRING_DRAW + index) for index in range(count)]

    def chain(self, ensemble: str, sizes: Sizes, draw: int) -> dict[str, Case]:
        """Runs an ensemble's steps, each on the outputs of those before it, and returns each step's case."""
        cases: dict[str, Case] = {}
        names = self._project.spec.ensembles[ensemble].input_names
        sent: Arrays = {}  # by the ensemble's own name, which several steps may share
        for step in self._project.chain(ensemble):
            case = self.case(step, sizes, draw)
            wires = {name: wire for name, wire in self._project.spec.models[step].wires.items() if wire[0] in cases}
            inputs = case.inputs | {name: cases[producer].outputs[output] for name, (producer, output) in wires.items()}
            inputs |= {
                name: sent.setdefault(names[step, name], inputs[name]) for name in inputs if (step, name) in names
            }
            is_same = all(inputs[name] is case.inputs[name] for name in inputs)
            cases[step] = case if is_same else Case(case.sizes, inputs, self.run(step, inputs, case.sizes))
        return cases

    def case(self, name: str, sizes: Sizes, draw: int = 0) -> Case:
        """Returns example inputs and their answers. The same arguments give the same case; `draw` varies the values."""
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
        """Returns the closest sizes that the budgets allow, and the example files of a model and of its producers."""
        sizes = within_budget(sizes, self._project.dims(name))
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
        if self._project.spec.models[name].source is None:
            with at(f"at {describe(sizes)}"):
                return self.python_model(name).infer(inputs)
        if shared := self._shared.take(name, inputs):
            return shared
        call, states = self.call(name), [generator_state()]
        # A model that seeds the generator itself leaves it in the same state twice, and does not sample.
        while call.noise_seed is None:
            outputs = self._run(call, inputs, sizes)
            states.append(generator_state())
            if states[-1] == states[-2]:
                self._shared.offer(name, inputs, outputs)
                return outputs
            if len(states) > 2:
                call.noise_seed = 0
        return self._run(call, inputs, sizes)

    def _responses(self, name: str, inputs: Arrays, sizes: Sizes) -> list[Arrays]:
        if self._project.spec.models[name].is_decoupled:
            return self.python_model(name).responses(inputs)
        return [self.run(name, inputs, sizes)]

    def samples(self, name: str) -> bool:
        """Whether a model has been seen to draw noise, itself or in a model that it runs."""
        if name in self._calls:
            return self._calls[name].noise_seed is not None
        return any(map(self.samples, self._project.steps(name) or self._project.spec.models[name].calls))

    @contextmanager
    def other_noise(self, seed: int) -> Iterator[None]:
        """Gives the models that sample other noise in the block."""
        calls = [call for call in self._calls.values() if call.noise_seed is not None]
        produced, self._produced = self._produced, {}
        for call in calls:
            call.noise_seed = seed
        try:
            yield
        finally:
            self._produced = produced
            for call in calls:
                call.noise_seed = 0

    def _run(self, call: Call, inputs: Arrays, sizes: Sizes) -> Arrays:
        fix = "Make the inputs, their ranges and the dims describe only what the model accepts, or give it 'examples'."
        with reported_as(InputError, f"PyTorch itself fails at {describe(sizes)}", fix), torch.no_grad():
            return to_arrays(call.unchanged(to_tensors(inputs, self.device)))


@dataclass(frozen=True)
class ModelReference:
    """The reference of one model of the spec."""

    project: Project
    reference: Reference
    name: str

    @property
    def model(self) -> Model:
        return self.project.spec.models[self.name]

    @functools.cached_property
    def dims(self) -> dict[str, Dim]:
        return self.project.dims(self.name)

    @property
    def axes(self) -> list[str]:
        """Its dims, and then the axes that derive from them."""
        served = (axis for carried in self.project.state(self.name) for axis in carried.shape)
        return [*self.dims, *(str(axis) for axis in (*served, *self.project.axes(self.name)) if is_derived(axis))]

    @functools.cached_property
    def initial_state(self) -> Arrays:
        """The state that a sequence starts with, as it is served."""
        sizes, state = corners(self.dims)[0], self.project.state(self.name)
        return {one.input: initial_value(self.call.module, self.model, one, sizes) for one in state}

    @property
    def device(self) -> str:
        return self.reference.device

    @property
    def call(self) -> Call:
        return self.reference.call(self.name)

    @property
    def is_program(self) -> bool:
        """Whether its source is a TorchScript or ONNX file, with no Python to observe."""
        return self.project.program_of(self.name) is not None

    @property
    def samples(self) -> bool:
        return self.reference.samples(self.name)

    def nearest(self, sizes: Sizes) -> Sizes:
        return self.reference.nearest(self.name, sizes)

    def inputs_at(self, sizes: Sizes, draw: int = 0) -> Arrays:
        """Returns the inputs of `case_at`, or of another draw, without running the model."""
        return self.reference.inputs(self.name, sizes, draw)

    def case_at(self, sizes: Sizes) -> Case:
        return self.reference.case(self.name, sizes)

    def example_at(self, sizes: Sizes) -> Case:
        """Returns a case to export with.

        No checked case has its values, so a value baked into the artifact is noticed.
        """
        return self.reference.case(self.name, sizes, draw=1)

    def run(self, inputs: Arrays, sizes: Sizes) -> Arrays:
        return self.reference.run(self.name, inputs, sizes)
