"""What a task is compared with: the model behind it in eager PyTorch, with its own tokenizer and processor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.contract import Dim, sizes_for
from triton_builder.core.errors import InputError
from triton_builder.sources.huggingface import HuggingFace
from triton_builder.sources.huggingface.files import TOKENIZER, has_tokenizer
from triton_builder.sources.huggingface.processors import Processors
from triton_builder.sources.reference import Reference
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Model, Task

Listener = Callable[[str, Mapping[str, Array]], None]


@dataclass(frozen=True)
class LibraryReference:
    project: Project
    reference: Reference
    name: str  # the task's
    listeners: list[Listener] = field(default_factory=list)  # they see each call that the task makes

    @property
    def task(self) -> Task:
        return self.project.spec.tasks[self.name]

    @property
    def declared(self) -> Model:
        """The spec's model that the task calls."""
        return self.project.spec.models[self.task.model]

    @property
    def dims(self) -> dict[str, Dim]:
        return self.project.dims(self.task.model)

    @property
    def device(self) -> str:
        return self.reference.device

    @property
    def model(self) -> Any:
        """The transformers model, or None for another kind of source."""
        source = str(self.declared.source)
        return self.reference.sources[source].module.model if self.project.spec.sources[source].huggingface else None

    @functools.cached_property
    def files(self) -> Processors:
        """Those of the task's `processor`, and for what that lacks, those of the model's own folder."""
        own, given = self._files_of(str(self.declared.source), HuggingFace.key), self._files_of(self.name, "processor")
        if has_tokenizer(given):
            own = {name: file for name, file in own.items() if name not in TOKENIZER}
        return Processors(own | given)

    def run(self, model: str, inputs: Mapping[str, Array]) -> Arrays:
        """Runs a model of the spec in eager PyTorch."""
        declared = self.project.spec.models[model].inputs
        if inputs.keys() != declared.keys():
            raise InputError(f"it sends {', '.join(inputs)} to {model}, which takes {', '.join(declared)}")
        lengths = (
            pair for name, one in declared.items() for pair in zip(one.shape or (), inputs[name].shape, strict=False)
        )
        return self.reference.run(model, dict(inputs), sizes_for(lengths, self.project.dims(model)))

    def _files_of(self, owner: str, key: str) -> dict[str, Any]:
        located = self.project.located.get((owner, key))
        return located.files if located else {}


class EagerModels:
    """Answers a task's calls with eager PyTorch."""

    def __init__(self, reference: LibraryReference) -> None:
        self._reference = reference

    def call(self, model: str, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        for listener in self._reference.listeners:
            listener(model, inputs)
        results = self._reference.run(model, inputs)
        if missing := [name for name in outputs if name not in results]:
            raise InputError(f"it needs the output '{missing[0]}' of {model}", "Add it to that model's 'outputs'.")
        return [results[name] for name in outputs]

    def hold(self, model: str, inputs: Mapping[str, Array], output: str) -> Array:
        return self.call(model, inputs, [output])[0]
