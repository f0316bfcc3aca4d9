"""The model behind a task, with its own tokenizer and processor."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.contract import sizes_for
from triton_builder.core.errors import InputError, suggest
from triton_builder.sources.huggingface import TOKENIZER, HuggingFace, has_tokenizer
from triton_builder.sources.huggingface.processors import Processors
from triton_builder.sources.reference import Reference
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Task


@dataclass(frozen=True)
class Original:
    project: Project
    reference: Reference
    name: str  # the task's
    listeners: list[Callable[[str, Mapping[str, Array]], None]] = field(
        default_factory=list
    )  # see each call of a model

    @property
    def task(self) -> Task:
        return self.project.spec.tasks[self.name]

    @property
    def source(self) -> str:
        return str(self.project.spec.models[self.task.model].source)

    @property
    def model(self) -> Any:
        """The transformers model, or None for another kind of source."""
        is_transformers = self.project.spec.sources[self.source].huggingface
        return self.reference.sources[self.source].module.model if is_transformers else None

    @functools.cached_property
    def processors(self) -> Processors:
        """Those of the task's `processor`, and for what that lacks, those of the model's own folder."""
        own, given = (
            located.files if (located := self.project.located.get(key)) else {}
            for key in ((self.source, HuggingFace.key), (self.name, "processor"))
        )
        return Processors(
            {name: file for name, file in own.items() if not (has_tokenizer(given) and name in TOKENIZER)} | given
        )

    @property
    def tokenizer(self) -> Any:
        return self.processors.tokenizer

    @functools.cached_property
    def generation(self) -> Any:
        """The model's generation config, with the spec's changes."""
        config = copy.deepcopy(self.model.generation_config)
        known = {*config.to_dict(), "language", "task"}
        for key, value in self.task.generation.items():
            if key not in known:
                raise InputError(f"generation: transformers has no setting '{key}'; {suggest(key, known)}")
            setattr(config, key, value)
        return config

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self.reference.device)

    def run(self, model: str, inputs: Mapping[str, Array]) -> Arrays:
        """Runs a model of the spec in eager PyTorch."""
        declared = self.project.spec.models[model].inputs
        if inputs.keys() != declared.keys():
            raise InputError(f"it sends {', '.join(inputs)} to {model}, which takes {', '.join(declared)}")
        for listener in self.listeners:
            listener(model, inputs)
        lengths = (
            pair for name, one in declared.items() for pair in zip(one.shape or (), inputs[name].shape, strict=False)
        )
        return self.reference.run(model, dict(inputs), sizes_for(lengths, self.project.dims(model)))

    def greedy(self, inputs: torch.Tensor, **options: Any) -> Any:
        """Runs transformers' generate. A setting that the spec has removed must not come back from the model's own."""
        with mock.patch.object(self.model, "generation_config", copy.deepcopy(self.generation)):
            single = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
            return self.model.generate(inputs, **single, **options)


class EagerModels:
    """Answers a task's calls with eager PyTorch."""

    def __init__(self, original: Original) -> None:
        self._original = original

    def call(self, model: str, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        results = self._original.run(model, inputs)
        if missing := [name for name in outputs if name not in results]:
            raise InputError(f"it needs the output '{missing[0]}' of {model}", "Add it to that model's 'outputs'.")
        return [results[name] for name in outputs]

    def hold(self, model: str, inputs: Mapping[str, Array], output: str) -> Array:
        return self.call(model, inputs, [output])[0]
