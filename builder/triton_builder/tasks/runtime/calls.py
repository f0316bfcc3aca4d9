"""Calls the other models of the server."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .interfaces import Array, DeviceTensor, Unavailable

NEWEST = -1
SECONDS_TO_LOAD = 120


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
        self._has_waited = False
        self._cpu = triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0)
        self._device = self._cpu if gpu is None else triton.PreferredMemory(triton.TRITONSERVER_MEMORY_GPU, gpu)
        self._device_works = gpu is None

    def wait_before_replacing(self, task: str) -> None:
        """While an older version of the task serves, it had better go on until the new models are there."""
        if self._versions and _is_ready(task):
            self._wait()

    def wait_before_first_call(self) -> None:
        """Triton may notice a deployment's task one poll before its models."""
        if not self._has_waited:
            self._has_waited = True
            self._wait()

    def _wait(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_LOAD
        for model, version in self._versions.items():
            while not _is_ready(model, version) and time.monotonic() < deadline:
                time.sleep(0.05)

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
        version = self._versions.get(model, NEWEST)
        request = triton.InferenceRequest(
            model_name=model,
            model_version=version,
            requested_output_names=list(outputs),
            inputs=tensors,
            preferred_memory=memory,
        )
        response = request.exec()
        if response.has_error():
            kind = RuntimeError if _is_ready(model, version) else Unavailable
            raise kind(f"{model} failed: {response.error().message()}")
        return [triton.get_output_tensor_by_name(response, name) for name in outputs]


def _is_ready(model: str, version: int = NEWEST) -> bool:
    try:
        return bool(triton.is_model_ready(model, "" if version == NEWEST else str(version)))
    except triton.TritonModelException:  # the server is starting or stopping
        return False
