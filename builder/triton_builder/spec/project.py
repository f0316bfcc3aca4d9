"""Pairs a spec with its folder, and resolves each model's dependencies, links and inherited dims."""

import graphlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from triton_builder.core.axes import Axis, dims_in
from triton_builder.core.contract import Dim
from triton_builder.core.errors import InputError, suggest
from triton_builder.core.gpu import Gpu
from triton_builder.core.releases import Release, find_release
from triton_builder.spec.criteria import EVERY_OUTPUT, Criteria
from triton_builder.spec.schema import OWN_LABELS, STEP, DimRange, Ensemble, Model, Spec, Task
from triton_builder.spec.sources import file_of
from triton_builder.spec.state import Carried, carried_by
from triton_builder.spec.task_kinds import INNER_STATE, NEXT_TOKEN, TASK_KINDS, Medium
from triton_builder.system.storage.located import Located


@dataclass(frozen=True)
class Project:
    spec: Spec
    file: Path  # in a folder without symbolic links, so that relative paths mean what they say
    overrides: tuple[str, ...] = ()
    located: Mapping[tuple[str, str], Located] = field(default_factory=dict)  # by owner and key, once fetched
    pinned: Mapping[tuple[str, str], str] = field(default_factory=dict)  # likewise: a place on the Hub, with its commit
    gpu_type: Gpu | None = None  # the one of the spec's `gpus` that plans are being built for

    def as_plain(self) -> dict[str, Any]:
        """Returns the project as plain data, for a container or a node, which has its own version of every library."""
        spec = self.spec.model_dump(by_alias=True, exclude_unset=True)
        located = {key: found.model_dump(mode="json") for key, found in self.located.items()}
        rest = {"overrides": self.overrides, "pinned": dict(self.pinned)}
        gpu_type = self.gpu_type and self.gpu_type.model_dump()
        return {"spec": spec, "file": str(self.file), "located": located, "gpu_type": gpu_type, **rest}

    @classmethod
    def from_plain(cls, fields: Mapping[str, Any]) -> Self:
        located = {key: Located.model_validate(found) for key, found in fields["located"].items()}
        gpu_type = fields["gpu_type"] and Gpu.model_validate(fields["gpu_type"])
        spec = Spec.model_validate(fields["spec"])
        return cls(spec, Path(fields["file"]), fields["overrides"], located, fields["pinned"], gpu_type)

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def release(self) -> Release:
        return find_release(self.spec.triton)

    @property
    def names(self) -> list[str]:
        """The names of all models, then of all ensembles and tasks."""
        return [*self.spec.models, *self.spec.ensembles, *self.spec.tasks]

    def select(self, only: Sequence[str]) -> list[str]:
        """Returns the models in `only`, or all, each after the models that it needs on the server."""
        for name in only:
            if name not in self.names:
                raise InputError(f"the spec has no model '{name}'; {suggest(name, self.names)}")
        chosen: dict[str, None] = {}
        for name in [name for name in self.names if name in only or not only]:
            chosen |= dict.fromkeys([*(self.select(self.needs(name)) if self.needs(name) else ()), name])
        return list(chosen)

    def needs(self, name: str) -> list[str]:
        """Returns an ensemble's steps, or the models that a Python model or a task calls."""
        if name in self.spec.tasks:
            return self.lineage(name)
        return self.steps(name) or self.spec.models[name].calls

    def section(self, name: str) -> Model | Ensemble | Task:
        if task := self.spec.tasks.get(name):
            return self._with_default_count(task)
        return self.spec.models.get(name) or self.spec.ensembles[name]

    def _with_default_count(self, task: Task) -> Task:
        """An instance of a task makes one call at a time, so by default it has one for each instance of its model."""
        if "count" in task.instances.model_fields_set:
            return task
        count = self.spec.models[task.model].instances.count
        return task.model_copy(update={"instances": task.instances.model_copy(update={"count": count})})

    def kind_of_task(self, name: str) -> str:
        return self.spec.tasks[name].kind or name

    def decodes(self, task: str) -> bool:
        """Whether a task runs a decoding loop, and not its model once on each row."""
        return self.spec.models[self.spec.tasks[task].model].method == STEP

    def medium_of(self, task: str) -> Medium:
        """Returns what a task takes. Where its kind allows several media, the inputs of its model tell."""
        media = TASK_KINDS[self.kind_of_task(task)].media
        inputs = self.spec.models[self.spec.tasks[task].model].inputs.values()
        if "image" in media and any(len(tensor.shape or ()) == 4 for tensor in inputs):
            return "image"
        if "audio" in media and any("float" in str(tensor.dtype) and not tensor.mask for tensor in inputs):
            return "audio"
        return media[0]

    def inputs_of_task(self, task: str) -> tuple[str, ...]:
        """Returns the inputs that hold a request's texts or its file."""
        medium = self.medium_of(task)
        return TASK_KINDS[self.kind_of_task(task)].text_inputs if medium == "text" else (medium,)

    def data_files(self, name: str) -> list[str]:
        """Returns the files of a model's labels. For a task, those of its model and its example files."""
        if task := self.spec.tasks.get(name):
            return self.data_files(task.model) + ([] if self.medium_of(name) == "text" else task.examples)
        labels = self.spec.models[name].labels.values() if name in self.spec.models else ()
        return [one for one in labels if isinstance(one, str) and one != OWN_LABELS]

    def calibration_of(self, name: str) -> list[str]:
        """Returns the file or folder that calibrates a model, if it needs one and has one."""
        model = self.spec.models.get(name)
        return [model.calibration] if model and model.calibration and model.is_calibrated else []

    def task_over(self, model: str) -> str | None:
        """Returns the first task that calls a model."""
        return next((name for name in self.spec.tasks if model in self.needs(name)), None)

    def sampling_task(self, name: str) -> str | None:
        """Returns the task whose samples a model of lower precision is also checked on. Under a decoder, in 8 bits."""
        model, task = self.spec.models[name], self.task_over(name)
        if task is None or model.precision == "fp32":
            return None
        return task if model.is_quantized or not self.decodes(task) else None

    def task_read_by(self, name: str) -> str | None:
        """Returns the task that runs while a model is built: on its calibration data, or on the task's samples."""
        if name not in self.spec.models:
            return None
        return self.task_over(name) if self.calibration_of(name) else self.sampling_task(name)

    def criteria(self, name: str) -> dict[str, Criteria]:
        """Returns a model's criteria by output. In 8 bits, and with no tolerance of its own, its task brings them."""
        model, task = self.spec.models[name], self.task_over(name)
        if isinstance(model.tolerance, dict):
            return model.tolerance
        if not (model.is_quantized and task) or model.tolerance:
            return {}
        if self.decodes(task):
            return {EVERY_OUTPUT: INNER_STATE} | ({"logits": NEXT_TOKEN} if model.method == STEP else {})
        own = TASK_KINDS[self.kind_of_task(task)].criteria
        return {self.spec.tasks[task].output or EVERY_OUTPUT: own} if own else {}

    def is_prepared(self, name: str) -> bool:
        """Whether a changed copy of the module is exported: by its `prepare` hook, or with its adapter merged."""
        model = self.spec.models[name]
        return bool(model.prepare or (model.source and self.spec.sources[model.source].adapter))

    def path(self, written: str) -> Path:
        return self.folder / os.path.expanduser(written)

    def steps(self, name: str) -> list[str]:
        """Returns the models of an ensemble, or none for a plain model."""
        return self.spec.ensembles[name].steps if name in self.spec.ensembles else []

    def lineage(self, name: str) -> list[str]:
        """Returns the models that run to make one example for `name`, producers first."""
        return self._upstream(name, lambda model: [producer for producer, _ in model.links.values()])

    def involved(self, name: str) -> list[str]:
        """Returns the models of `lineage`, and all that the Python models among them call."""
        return self._upstream(name, lambda model: [*(producer for producer, _ in model.links.values()), *model.calls])

    def chain(self, ensemble: str) -> list[str]:
        """Returns an ensemble's steps, each after those that feed it."""
        order = self._upstream(ensemble, lambda model: [producer for producer, _ in model.wires.values()])
        return [step for step in order if step in self.steps(ensemble)]

    def _upstream(self, name: str, before: Callable[[Model], list[str]]) -> list[str]:
        graph: dict[str, list[str]] = {}
        waiting = list(self.steps(name) or [self.spec.tasks[name].model if name in self.spec.tasks else name])
        while waiting:
            if (model := waiting.pop(0)) not in graph:
                graph[model] = before(self.spec.models[model])
                waiting += graph[model]
        return list(graphlib.TopologicalSorter(graph).static_order())

    def sources(self, name: str) -> tuple[str, ...]:
        return tuple(sorted({source for model in self.involved(name) if (source := self.spec.models[model].source)}))

    def files_of(self, owner: str) -> dict[str, Located]:
        """Returns the fetched files of a source, by the key that names them."""
        return {
            key: found
            for (name, key), found in self.located.items()
            if name == owner and key not in ("files", "processor")
        }

    def extra_files(self, model: str) -> dict[str, Path]:
        """Returns a Python model's `files`, by name."""
        located = self.located.get((model, "files"))
        return located.files if located else {}

    def program_of(self, model: str) -> Located | None:
        """Returns the TorchScript or ONNX file that is a model's source, or None for any other source."""
        source = self.spec.models[model].source
        return self.located[source, "checkpoint"] if source and self.spec.sources[source].is_program else None

    def code_folders(self, sources: tuple[str, ...]) -> list[Path]:
        """Returns the folders that these sources import from, ahead of the installed packages."""
        files = [file_of(self.spec.sources[source].factory) for source in sources]
        folders = [Path(os.path.abspath(self.path(file))).parent for file in files if file]
        return list(dict.fromkeys([*folders, self.folder]))

    def factory_packages(self) -> set[str]:
        """Returns the packages that hold a factory given as package.module:NAME."""
        factories = [source.factory for source in self.spec.sources.values() if source.factory]
        return {re.split("[.:]", factory)[0] for factory in factories if not file_of(factory)}

    def all_code_folders(self) -> list[Path]:
        """Returns the code folders of every source, and of every function that a model names."""
        functions = [one for model in self.spec.models.values() for one in model.functions]
        files = [file for function in functions if (file := file_of(function))]
        folders = [Path(os.path.abspath(self.path(file))).parent for file in files]
        return [*self.code_folders(tuple(self.spec.sources)), *folders]

    def dims(self, name: str) -> dict[str, Dim]:
        """Returns the dims that size a model's examples. A decoder has those of its encoder too."""
        if steps := self.steps(name):
            return _intersection([self.dims(step) for step in steps])
        lineage = [self.spec.models[model] for model in self.lineage(name)]
        dims = resolve_dims(self.spec.dims, {})
        for model in lineage:
            dims = resolve_dims(model.dims, dims)
        used = {dim for axis in self.axes(name) for dim in dims_in(axis)}
        return {dim: sizes for dim, sizes in dims.items() if dim in used}

    def axes(self, name: str) -> list[Axis]:
        """Returns every axis that the inputs of a model, or of those that feed it, declare."""
        tensors = (tensor for model in self.lineage(name) for tensor in self.spec.models[model].inputs.values())
        return list(dict.fromkeys(axis for tensor in tensors for axis in tensor.shape or ()))

    def state(self, name: str) -> list[Carried]:
        model = self.spec.models.get(name)
        return carried_by(model, self.dims(name)) if model and model.state else []

    def tolerance(self, name: str) -> float:
        section = self.section(name)
        if isinstance(section, Model) and not section.calls:
            return section.allowed_error
        return section.tolerance if isinstance(section.tolerance, float) else sum(map(self.tolerance, self.needs(name)))


def resolve_dims(changes: Mapping[str, DimRange], base: dict[str, Dim]) -> dict[str, Dim]:
    resolved = dict(base)
    for name, change in changes.items():
        try:
            resolved[name] = change.resolve(base.get(name))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return resolved


def _intersection(steps: list[dict[str, Dim]]) -> dict[str, Dim]:
    shared: dict[str, Dim] = {}
    for dims in steps:
        for name, dim in dims.items():
            other = shared.get(name, dim)
            low, high = max(dim.min, other.min), min(dim.max, other.max)
            if dim.step != other.step or low not in dim.sizes or low not in other.sizes:
                raise ValueError(f"its steps disagree about the sizes of '{name}'")
            shared[name] = DimRange(min=low, max=high).resolve(other)
    return shared
