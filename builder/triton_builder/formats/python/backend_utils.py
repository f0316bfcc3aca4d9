"""Stands in for `triton_python_backend_utils`, which exists only inside Triton.

It gives a Python model's reference answers. Whether the model works is then settled on the real server.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import numpy as np
from tritonclient.utils import triton_to_np_dtype

from triton_builder.core.cases import Array, Arrays, as_bytes
from triton_builder.core.errors import InputError

TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


@dataclass(frozen=True)
class Host:
    """The running model's folder, and the function that answers its calls to other models."""

    folder: Path
    infer: Callable[[str, Arrays, bool], list[Arrays]]  # the flag says whether several responses are expected
    takes_sequences: bool


hosts: list[Host] = []  # the last is the running model's; its own threads must see it too


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(8)

    def __init__(self, message: str = "", code: int = INTERNAL) -> None:
        self._message, self._code = message, code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


class Tensor:
    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"Tensor '{name}' takes a NumPy array, not a {type(array).__name__}")
        if array.dtype.kind == "U":
            raise TypeError(f"Tensor '{name}' has NumPy's own string type, which crashes Triton; pass dtype=object")
        self._name, self._array = name, as_bytes(array) if array.dtype.kind in "OS" else array.copy()

    @classmethod
    def from_dlpack(cls, name: str, tensor: Any) -> Self:
        import torch  # NumPy cannot import a bare DLPack capsule

        return cls(name, torch.from_dlpack(tensor).cpu().numpy())

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True

    def as_numpy(self) -> Array:
        return self._array

    def to_dlpack(self) -> object:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> object:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> object:
        return self._array.__dlpack_device__()


class InferenceResponse:
    def __init__(self, output_tensors: Sequence[Tensor] = (), error: TritonError | None = None, **_: object) -> None:
        self._tensors, self._error = list(output_tensors), error

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error


class InferenceResponseSender:
    def __init__(self) -> None:
        self.responses: list[InferenceResponse] = []
        self.is_complete = threading.Event()
        self.is_taken = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self.is_complete.is_set():
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        self.responses += [response] if response else []
        if flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL:
            self.is_complete.set()

    def is_cancelled(self) -> bool:
        return False


class InferenceRequest:
    def __init__(
        self, *, model_name: str, requested_output_names: Sequence[str], inputs: Sequence[Tensor], **_: object
    ) -> None:
        self._model, self._outputs, self._inputs = model_name, list(requested_output_names), list(inputs)
        self.sender = InferenceResponseSender()

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def requested_output_names(self) -> list[str]:
        return self._outputs

    def request_id(self) -> str:
        return ""

    def correlation_id(self) -> int:
        return int(hosts[-1].takes_sequences)

    def flags(self) -> int:
        """Each checked request is a whole sequence."""
        whole = TRITONSERVER_REQUEST_FLAG_SEQUENCE_START | TRITONSERVER_REQUEST_FLAG_SEQUENCE_END
        return whole if hosts[-1].takes_sequences else 0

    def parameters(self) -> str:
        return "{}"

    def is_cancelled(self) -> bool:
        return False

    def get_response_sender(self) -> InferenceResponseSender:
        self.sender.is_taken = True
        return self.sender

    def exec(self, decoupled: bool = False) -> InferenceResponse | Iterator[InferenceResponse]:
        each = hosts[-1].infer(self._model, {tensor.name(): tensor.as_numpy() for tensor in self._inputs}, decoupled)
        given = dict.fromkeys(name for outputs in each for name in outputs)
        if unknown := [name for name in self._outputs if name not in given]:
            raise InputError(f"it asks {self._model} for '{unknown[0]}', which gives only {', '.join(given)}")
        wanted = self._outputs or given
        responses = [InferenceResponse([Tensor(name, one[name]) for name in wanted if name in one]) for one in each]
        return iter(responses) if decoupled else responses[0]

    async def async_exec(self, decoupled: bool = False) -> InferenceResponse | Iterator[InferenceResponse]:
        return self.exec(decoupled)


def _log(message: str, *level: object) -> None:
    logging.getLogger(__name__).debug("%s", message)


Logger = SimpleNamespace(
    **dict.fromkeys(["log", "log_info", "log_warn", "log_error", "log_verbose"], _log),
    **{level: level for level in ("INFO", "WARNING", "ERROR", "VERBOSE")},
)


@dataclass
class PreferredMemory:
    preferred_memory_type: int
    preferred_device_id: int = 0


def _tensor(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    return next((tensor for tensor in tensors if tensor.name() == name), None)


def get_input_tensor_by_name(request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor(request.inputs(), name)


def get_output_tensor_by_name(response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor(response.output_tensors(), name)


def get_input_config_by_name(config: Any, name: str) -> Any:
    return next((tensor for tensor in config["input"] if tensor["name"] == name), None)


def get_output_config_by_name(config: Any, name: str) -> Any:
    return next((tensor for tensor in config["output"] if tensor["name"] == name), None)


def triton_string_to_numpy(data_type: str) -> Any:
    return triton_to_np_dtype(data_type.removeprefix("TYPE_").replace("STRING", "BYTES"))


def using_decoupled_model_transaction_policy(config: Any) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    return str(hosts[-1].folder)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"the checks run a Python model without Triton, and have no pb_utils.{name}")
