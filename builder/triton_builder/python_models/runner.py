"""Loads a Python model from a copy of its final files, and sends it requests as Triton would."""

import asyncio
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format

from triton_builder.cases import Arrays, at_least_1d, dtype_name
from triton_builder.check.artifact import Runner
from triton_builder.contract import BATCH, Sizes, triton_type
from triton_builder.eager.sources import attribute
from triton_builder.eager.user_code import import_file, reported_as
from triton_builder.errors import InputError, at, suggest
from triton_builder.python_models import backend_utils
from triton_builder.python_models.files import copy_files
from triton_builder.spec.passthrough import parse_passthrough
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Model

Run = Callable[[str, Arrays, Sizes], Arrays]


class PythonRunner(Runner):
    def __init__(self, project: Project, name: str, scratch: Path, run: Run) -> None:
        self._project, self._name, self._model = project, name, project.spec.models[name]
        self._folder = scratch / name / str(self._model.version)
        self._run = run
        self._instance: Any = None
        copy_files(project, name, self._folder)

    def infer(self, inputs: Arrays) -> Arrays:
        declared = self._model.declared_outputs
        tensors = [backend_utils.Tensor(name, array) for name, array in at_least_1d(inputs).items()]
        request = backend_utils.InferenceRequest(
            model_name=self._name, requested_output_names=list(declared), inputs=tensors
        )
        with self._hosted():
            self._instance = self._instance or self._initialized(inputs)
            responses = self._instance.execute([request])
            responses = asyncio.run(responses) if inspect.iscoroutine(responses) else responses
        if not (isinstance(responses, list) and len(responses) == 1 and hasattr(responses[0], "output_tensors")):
            raise InputError("its execute must return a list with one InferenceResponse for each request")
        if error := responses[0].error():
            raise InputError(f"it answers with an error: {error.message()}", "Give it 'examples' that it accepts.")
        outputs = {tensor.name(): tensor.as_numpy() for tensor in responses[0].output_tensors()}
        for name, output in declared.items():
            if name not in outputs:
                raise InputError(f"it returns no '{name}'; {suggest(name, outputs)}")
            if (dtype := dtype_name(outputs[name])) != output.dtype:
                raise InputError(f"it returns '{name}' as {dtype}, and 'outputs' declares {output.dtype}")
        return {name: outputs[name] for name in declared}

    @contextmanager
    def _hosted(self) -> Iterator[None]:
        sys.modules["triton_python_backend_utils"] = backend_utils
        token = backend_utils.host.set(backend_utils.Host(self._folder, self._call))
        try:
            with reported_as(InputError, "its code fails"):
                yield
        except InputError as error:
            # Point at the user's own file, not at the copy.
            error.message = error.message.replace(os.path.relpath(self._folder / "model.py"), self._entry_point)
            if "ModuleNotFoundError" in error.message:
                error.fix = "List a module of your own in 'files', and a package in 'requirements', and install it."
            raise
        finally:
            backend_utils.host.reset(token)

    @property
    def _entry_point(self) -> str:
        code = str(self._model.code)
        return code if code.endswith(".py") else f"{code.rstrip('/')}/model.py"

    def _initialized(self, inputs: Arrays) -> Any:
        # On the server it has only its own folder and the installed packages.
        import_path, own = list(sys.path), set(map(str, self._project.code_folders(tuple(self._project.spec.sources))))
        sys.path[:] = [entry for entry in import_path if entry not in own]
        try:
            instance = attribute(import_file(self._folder / "model.py"), "TritonPythonModel")()
        finally:
            # What it or a library has added stays, for the imports that come later.
            sys.path[:] = dict.fromkeys([*import_path, *sys.path, str(self._folder)])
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
        """As much as is known before it has run."""

        def entries(dtypes: dict[str, str]) -> list[dict[str, Any]]:
            return [{"name": name, "data_type": triton_type(dtype), "dims": [-1]} for name, dtype in dtypes.items()]

        given = json_format.MessageToDict(parse_passthrough(self._model.config), preserving_proto_field_name=True)
        return {
            "name": self._name,
            "max_batch_size": self._project.dims(self._name)[BATCH].max if _batches(self._model) else 0,
            "input": entries({name: dtype_name(array) for name, array in inputs.items()}),
            "output": entries({name: output.dtype for name, output in self._model.declared_outputs.items()}),
            "parameters": {},
        } | given

    def _call(self, name: str, inputs: Arrays) -> Arrays:
        """Another model's answer from PyTorch, for inputs and outputs as a client has them."""
        if name not in self._model.calls:
            raise InputError(
                f"it calls '{name}', which 'calls' does not list", "Add it, so that it is built and loaded."
            )
        model = self._project.spec.models[name]
        if inputs.keys() != model.inputs.keys():
            raise InputError(f"it sends {', '.join(inputs)} to {name}, which takes {', '.join(model.inputs)}")
        with at(f"its call to {name}"):
            inputs, sizes = self._within_contract(name, inputs)
            outputs = at_least_1d(self._run(name, inputs, sizes))
        return {key: array[:, None] if array.ndim == 1 and _batches(model) else array for key, array in outputs.items()}

    def _within_contract(self, name: str, inputs: Arrays) -> tuple[Arrays, Sizes]:
        """A CPU would take sizes that were never checked, and that a plan refuses."""
        model, dims, inputs = self._project.spec.models[name], self._project.dims(name), dict(inputs)
        sizes: Sizes = {}
        for key, declared in model.inputs.items():
            if declared.shape is None:
                continue
            shape, array = list(declared.shape), inputs[key]
            if key in model.batch_axis:
                shape.insert(0, shape.pop(model.batch_axis[key]))
            sent = [*shape, 1] if not shape or (shape == [BATCH] and _batches(model)) else shape
            pairs = list(zip(sent, array.shape, strict=False))
            sizes |= {axis: size for axis, size in pairs if isinstance(axis, str)}
            fits = (size in dims[axis].sizes if isinstance(axis, str) else size == axis for axis, size in pairs)
            if array.ndim != len(sent) or not all(fits) or dtype_name(array) != declared.served_dtype:
                ranges = "".join(
                    f", {axis} {dims[axis].min} to {dims[axis].max}" for axis in sent if isinstance(axis, str)
                )
                raise InputError(
                    f"'{key}' is {dtype_name(array)} {list(array.shape)}, not {declared.served_dtype} {sent}{ranges}",
                    "Widen that model's dims, or narrow this one's.",
                )
            inputs[key] = np.reshape(array, array.shape[: len(shape)])
        return inputs, sizes


def _batches(model: Model) -> bool:
    """As far as the spec tells. If the checks turn batching off, the server has the last word."""
    shapes = {name: tensor.shape for name, tensor in model.inputs.items() if tensor.shape is not None}
    axes = (shape[model.batch_axis.get(name, 0) :][:1] for name, shape in shapes.items())
    return model.batching.enabled and bool(shapes) and all(axis == [BATCH] for axis in axes)
