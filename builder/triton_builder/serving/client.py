"""One interface to Triton over gRPC and HTTP. A client may be used from many threads."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tritonclient.grpc
import tritonclient.http
import urllib3
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from triton_builder.cases import Arrays
from triton_builder.errors import CheckError
from triton_builder.serving.server import Protocol

CONNECTIONS = 32


class Client(ABC):
    protocol: Protocol

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self._timeout = timeout

    @abstractmethod
    def server_version(self) -> str: ...

    @abstractmethod
    def infer(self, model: str, version: int, inputs: Arrays, outputs: list[str]) -> Arrays: ...

    @abstractmethod
    def _statistics(self, model: str, version: int) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...

    def executions(self, model: str, version: int) -> dict[int, int]:
        """How often the model has run, by batch size."""
        batches = self._statistics(model, version)["model_stats"][0].get("batch_stats", [])
        return {int(batch["batch_size"]): int(batch["compute_infer"].get("count", 0)) for batch in batches}

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            raise CheckError(f"the {self.protocol} request failed: {error.message()}") from error
        except (urllib3.exceptions.HTTPError, json.JSONDecodeError) as error:
            raise CheckError(f"the {self.protocol} request failed: {error}") from error


class GrpcClient(Client):
    protocol = "grpc"

    def __init__(self, url: str, timeout: float) -> None:
        super().__init__(url, timeout)
        options = [(f"grpc.max_{way}_message_length", 2**31 - 1) for way in ("send", "receive")]
        options.append(("grpc.enable_http_proxy", 0))  # gRPC would send even loopback traffic through http_proxy
        self._client = tritonclient.grpc.InferenceServerClient(url, channel_args=options)

    def server_version(self) -> str:
        with self._reporting():
            return str(self._client.get_server_metadata(client_timeout=self._timeout).version)

    def infer(self, model: str, version: int, inputs: Arrays, outputs: list[str]) -> Arrays:
        with self._reporting():
            tensors = _tensors(tritonclient.grpc, inputs)
            return _arrays(self._client.infer(model, tensors, str(version), client_timeout=self._timeout), outputs)

    def _statistics(self, model: str, version: int) -> Any:
        with self._reporting():
            return self._client.get_inference_statistics(
                model, str(version), as_json=True, client_timeout=self._timeout
            )

    def close(self) -> None:
        self._client.close()


class HttpClient(Client):
    """tritonclient encodes the messages. Its own HTTP transport is tied to one thread, so urllib3 sends them."""

    protocol = "http"

    def __init__(self, url: str, timeout: float) -> None:
        super().__init__(url, timeout)
        self._pool = urllib3.PoolManager(maxsize=CONNECTIONS, retries=False, timeout=timeout)

    def server_version(self) -> str:
        with self._reporting():
            return str(self._request("GET", "v2").json().get("version"))

    def infer(self, model: str, version: int, inputs: Arrays, outputs: list[str]) -> Arrays:
        codec, length = tritonclient.http.InferenceServerClient, "Inference-Header-Content-Length"
        with self._reporting():
            body, json_size = codec.generate_request_body(_tensors(tritonclient.http, inputs))
            headers = {length: str(json_size)} if json_size else {}
            response = self._request("POST", f"v2/models/{model}/versions/{version}/infer", body=body, headers=headers)
            return _arrays(
                codec.parse_response_body(response.data, header_length=response.headers.get(length)), outputs
            )

    def _statistics(self, model: str, version: int) -> Any:
        with self._reporting():
            return self._request("GET", f"v2/models/{model}/versions/{version}/stats").json()

    def _request(self, method: str, path: str, **options: Any) -> urllib3.BaseHTTPResponse:
        response = self._pool.request(method, f"http://{self.url}/{path}", **options)
        if response.status != 200:
            raise InferenceServerException(f"{response.status} {response.data[:2000].decode(errors='replace')}")
        return response

    def close(self) -> None:
        self._pool.clear()


CLIENTS: dict[Protocol, type[GrpcClient | HttpClient]] = {"grpc": GrpcClient, "http": HttpClient}


def _tensors(library: Any, inputs: Arrays) -> list[Any]:
    tensors = []
    for name, array in inputs.items():
        tensors.append(library.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array)
    return tensors


def _arrays(result: Any, names: list[str]) -> Arrays:
    return {name: array for name in names if (array := result.as_numpy(name)) is not None}
