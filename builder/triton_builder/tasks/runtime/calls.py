"""Calls the other models of the server."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .interfaces import Array, DeviceTensor, Unavailable

NEWEST = -1
SECONDS_TO_LOAD = 120
NOT_READY = re.compile("' is not ready|Server not ready|is not at ready state")


class _DeviceTensor:
    """An output that is passed on as an input. Triton copies a tensor to its shared memory only the first time."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.shape = tensor, tuple(tensor.shape())

    def named(self, name: str) -> Any:
        if self._tensor.name() != name:
            self._tensor = triton.Tensor.from_dlpack(name, self._tensor.to_dlpack())
        return self._tensor


class ServedModels:
    def __init__(self, gpu: int | None, versions: Mapping[str, int]) -> None:
        """`versions` are those that `deploy` has tied this task to. Of any other model, it calls the newest."""
        self._versions = versions
        self._has_answered: set[str] = set()
        self._loaded_by = time.monotonic() + SECONDS_TO_LOAD
        self._cpu = triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0)
        self._device = self._cpu if gpu is None else triton.PreferredMemory(triton.TRITONSERVER_MEMORY_GPU, gpu)
        self._device_works = gpu is None

    def call(self, model: str, inputs: Mapping[str, Array | DeviceTensor], outputs: Sequence[str]) -> list[Array]:
        return [tensor.as_numpy() for tensor in self._run(model, inputs, outputs, self._cpu)]

    def hold(self, model: str, inputs: Mapping[str, Array | DeviceTensor], output: str) -> DeviceTensor:
        try:
            (tensor,) = self._run(model, inputs, [output], self._device)
        except (RuntimeError, triton.TritonModelException) as error:
            if self._device_works:
                raise
            # GPU memory reaches this process by CUDA IPC, which WSL2 lacks. A fault of the request fails here again.
            (tensor,) = self._run(model, inputs, [output], self._cpu)
            triton.Logger.log_warn(f"the cache stays in host memory, since GPU memory cannot be shared: {error}")
            self._device = self._cpu
        self._device_works = True
        return _DeviceTensor(tensor)

    def _run(self, model: str, inputs: Mapping[str, Any], outputs: Sequence[str], memory: Any) -> list[Any]:
        tensors = [
            triton.Tensor(name, value) if isinstance(value, np.ndarray) else value.named(name)
            for name, value in inputs.items()
        ]
        fields = {"requested_output_names": list(outputs), "inputs": tensors, "preferred_memory": memory}
        version = self._versions.get(model, NEWEST)
        while (
            response := triton.InferenceRequest(model_name=model, model_version=version, **fields).exec()
        ).has_error():
            # By its words: triton.is_model_ready can crash a server that is starting or stopping.
            problem = response.error().message()
            if not NOT_READY.search(problem):
                raise RuntimeError(f"{model} failed: {problem}")
            if not self._may_be_loading(model):
                raise Unavailable(f"{model} is not loaded: {problem}")
            time.sleep(0.05)
        self._has_answered.add(model)
        return [triton.get_output_tensor_by_name(response, name) for name in outputs]

    def _may_be_loading(self, model: str) -> bool:
        """Triton loads a deployment's task and its models side by side, so the task may be ready first."""
        return model in self._versions and model not in self._has_answered and time.monotonic() < self._loaded_by
