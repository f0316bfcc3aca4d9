"""Calls the other models of the server."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .interfaces import Array, BadRequest, DeviceTensor


def as_triton_error(error: Exception) -> Any:
    code = triton.TritonError.INVALID_ARG if isinstance(error, BadRequest) else triton.TritonError.INTERNAL
    return triton.TritonError(str(error), code)


class _DeviceTensor:
    """An output that is passed on as an input. Triton copies a tensor to its shared memory only the first time."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.shape = tensor, tuple(tensor.shape())

    def named(self, name: str) -> Any:
        if self._tensor.name() != name:
            self._tensor = triton.Tensor.from_dlpack(name, self._tensor.to_dlpack())
        return self._tensor


class ServedModels:
    def __init__(self, gpu: int | None) -> None:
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
        response = triton.InferenceRequest(
            model_name=model, requested_output_names=list(outputs), inputs=tensors, preferred_memory=memory
        ).exec()
        if response.has_error():
            raise RuntimeError(f"{model} failed: {response.error().message()}")
        return [triton.get_output_tensor_by_name(response, name) for name in outputs]
