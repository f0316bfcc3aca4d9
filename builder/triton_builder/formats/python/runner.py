"""Loads a Python model from a copy of its final files, and sends it requests as Triton would."""

import builtins
import functools
import importlib.metadata
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from google.protobuf import json_format

from triton_builder.core.axes import dims_in, shape_at
from triton_builder.core.cases import Arrays, at_least_1d, dtype_name, joined
from triton_builder.core.contract import BATCH, Sizes, sizes_for, triton_type
from triton_builder.core.errors import BuilderError, InputError, MachineError, at, suggest
from triton_builder.core.runner import Runner
from triton_builder.formats.python import backend_utils
from triton_builder.formats.python.execution import responses_to
from triton_builder.sources.eager.modules import attribute
from triton_builder.sources.eager.user_code import import_file, is_library, reported_as
from triton_builder.spec.passthrough import parse_passthrough
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Model
from triton_builder.system.cache.facts import installed_folders

IMPORT = builtins.__import__
Run = Callable[[str, Arrays, Sizes], list[Arrays]]


class PythonRunner(Runner):
    def __init__(self, project: Project, name: str, code: Path, scratch: Path, run: Run) -> None:
        """`code` holds its final files. It runs from a copy, since it may write beside them."""
        self._project, self._name, self._model = project, name, project.spec.models[name]
        self._folder = scratch / name / str(self._model.version)
        self._run = run
        self._instance: Any = None
        self._not_installed: set[str] = set()  # what it imports from PYTHONPATH, which an image will lack
        shutil.copytree(code, self._folder)

    def infer(self, inputs: Arrays) -> Arrays:
        try:
            outputs = joined(self.responses(inputs))
        except ValueError as error:
            raise InputError(f"its responses cannot be joined along their last axis: {error}") from error
        for name, output in self._model.declared_outputs.items():
            if name not in outputs:
                raise InputError(f"it returns no '{name}'; {suggest(name, outputs)}")
            if (dtype := dtype_name(outputs[name])) != output.dtype:
                raise InputError(f"it returns '{name}' as {dtype}, and 'outputs' declares {output.dtype}")
        return {name: outputs[name] for name in self._model.declared_outputs}

    def responses(self, inputs: Arrays) -> list[Arrays]:
        tensors = [backend_utils.Tensor(name, array) for name, array in at_least_1d(inputs).items()]
        request = backend_utils.InferenceRequest(
            model_name=self._name, requested_output_names=list(self._model.declared_outputs), inputs=tensors
        )
        with self._hosted():
            self._instance = self._instance or self._initialized(inputs)
            responses = responses_to(self._instance, request, decoupled=self._model.is_decoupled)
        for error in filter(None, (response.error() for response in responses)):
            raise InputError(f"it answers with an error: {error.message()}", "Give it 'examples' that it accepts.")
        return [{tensor.name(): tensor.as_numpy() for tensor in one.output_tensors()} for one in responses]

    def notes(self) -> list[str]:
        found = f"It imports {', '.join(sorted(self._not_installed))} from PYTHONPATH"
        return (
            [f"{found}. A server elsewhere has only what 'files' and 'requirements' list."]
            if self._not_installed
            else []
        )

    @contextmanager
    def _hosted(self) -> Iterator[None]:
        sys.modules["triton_python_backend_utils"] = backend_utils
        backend_utils.hosts.append(
            backend_utils.Host(self._folder, self._call, "sequence_batching" in self._model.config)
        )
        try:
            with reported_as(InputError, "its code fails"), mock.patch("builtins.__import__", self._import):
                yield
        except BuilderError as error:
            # Point at the user's own file, not at the copy.
            error.message = error.message.replace(os.path.relpath(self._folder / "model.py"), self._entry_point)
            if isinstance(error, MachineError) and isinstance(error.__cause__, ModuleNotFoundError):
                error.fix += " List a package in 'requirements', and a module of your own in 'files'."
            raise
        finally:
            backend_utils.hosts.pop()

    def _import(self, name: str, scope: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Imports a module, and reports one that Triton would not find in the model's folder or installed packages."""
        module = IMPORT(name, scope, *arguments, **keywords)
        if str((scope or {}).get("__file__")).startswith(f"{self._folder}/"):
            package = module.__name__.partition(".")[0]
            top = sys.modules.get(package, module)
            place = Path(
                next(iter(getattr(top, "__path__", ())), None) or getattr(top, "__file__", None) or self._folder
            )
            if not (place.is_relative_to(self._folder) or is_library(str(place)) or _is_installed(package)):
                if place.parent in self._project.all_code_folders():
                    raise InputError(f"it imports {package}, which Triton would not find", "List its file in 'files'.")
                self._not_installed.add(package)
        return module

    @property
    def _entry_point(self) -> str:
        code = str(self._model.code)
        return code if code.endswith(".py") else f"{code.rstrip('/')}/model.py"

    def _initialized(self, inputs: Arrays) -> Any:
        instance = attribute(import_file(self._folder / "model.py"), "TritonPythonModel")()
        if hasattr(instance, "initialize"):
            instance.initialize(
                {
                    "model_config": json.dumps(self._config(inputs)),
                    "model_instance_kind": "CPU",
                    "model_instance_name": f"{self._name}_0_0",
                    "model_instance_device_id": "0",
                    "model_repository": str(self._folder.parent),
                    "model_version": self._folder.name,
                    "model_name": self._name,
                }
            )
        return instance

    def _config(self, inputs: Arrays) -> dict[str, Any]:
        """Returns the parts of the model's config that are known before it has run."""

        def entries(dtypes: dict[str, str]) -> list[dict[str, Any]]:
            return [{"name": name, "data_type": triton_type(dtype), "dims": [-1]} for name, dtype in dtypes.items()]

        given = json_format.MessageToDict(parse_passthrough(self._model.config), preserving_proto_field_name=True)
        return {
            "name": self._name,
            "max_batch_size": self._project.dims(self._name)[BATCH].max if _batches(self._model) else 0,
            "input": entries({name: dtype_name(array) for name, array in inputs.items()}),
            "output": entries({name: output.dtype for name, output in self._model.declared_outputs.items()}),
            "parameters": {},
            "model_transaction_policy": {"decoupled": self._model.is_decoupled},
        } | given

    def _call(self, name: str, inputs: Arrays, decoupled: bool) -> list[Arrays]:
        """Answers a call to another model with PyTorch. Inputs and outputs are shaped as a Triton client sees them."""
        if name not in self._model.calls:
            raise InputError(
                f"it calls '{name}', which 'calls' does not list", "Add it, so that it is built and loaded."
            )
        model = self._project.spec.models[name]
        if inputs.keys() != model.inputs.keys():
            raise InputError(f"it sends {', '.join(inputs)} to {name}, which takes {', '.join(model.inputs)}")
        if model.is_decoupled and not decoupled:
            raise InputError(f"it calls {name}, which is decoupled", "Call it with exec(decoupled=True).")
        with at(f"its call to {name}"):
            responses = map(at_least_1d, self._run(name, *self._within_contract(name, inputs)))
        widens = _batches(model) and not model.is_decoupled
        return [
            {key: one[:, None] if one.ndim == 1 and widens else one for key, one in each.items()} for each in responses
        ]

    def _within_contract(self, name: str, inputs: Arrays) -> tuple[Arrays, Sizes]:
        """Checks a call's inputs against the callee's dims. A CPU would accept unchecked sizes that a plan refuses."""
        model, dims, inputs = self._project.spec.models[name], self._project.dims(name), dict(inputs)
        shapes = {key: model.batch_first_shape(key) for key, declared in model.inputs.items() if not declared.link}
        sizes = sizes_for((pair for key in shapes for pair in zip(shapes[key], inputs[key].shape, strict=False)), dims)
        for key, shape in shapes.items():
            declared, array = model.inputs[key], inputs[key]
            sent = [*shape, 1] if not shape or (shape == [BATCH] and _batches(model)) else shape
            own = dict.fromkeys(dim for axis in sent for dim in dims_in(axis))
            fits = array.ndim == len(sent) and list(array.shape) == shape_at(sent, sizes)
            fits = fits and all(sizes[dim] in dims[dim].sizes for dim in own)
            if not fits or dtype_name(array) != declared.served_dtype:
                ranges = "".join(f", {dim} {dims[dim].min} to {dims[dim].max}" for dim in own)
                raise InputError(
                    f"'{key}' is {dtype_name(array)} {list(array.shape)}, not {declared.served_dtype} {sent}{ranges}",
                    "Widen that model's dims, or narrow this one's.",
                )
            inputs[key] = np.reshape(array, array.shape[: len(shape)])
        return inputs, sizes


@functools.cache
def _is_installed(package: str) -> bool:
    """Returns whether pip installed the package in this environment, editable installs included."""
    found = importlib.metadata.distributions(path=list(installed_folders()))
    return any(
        package in (one.name.replace("-", "_").lower(), *(one.read_text("top_level.txt") or "").split())
        for one in found
    )


def _batches(model: Model) -> bool:
    """Returns whether the spec enables batching. The checks may still turn it off, which validation covers."""
    shapes = {name: tensor.shape for name, tensor in model.inputs.items() if tensor.shape is not None}
    axes = (shape[model.batch_axis.get(name, 0) :][:1] for name, shape in shapes.items())
    return model.batching.enabled and bool(shapes) and all(axis == [BATCH] for axis in axes)
