"""One interface to Triton over gRPC and HTTP. Under load a request is encoded once, and few answers are decoded."""

import dataclasses
import functools
import http.client
import json
import ssl
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import tritonclient.grpc
import tritonclient.http
from google.protobuf import json_format
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.errors import CheckError, MachineError, at
from triton_builder.serving.launchers.base import Protocol

HEADER_LENGTH = "Inference-Header-Content-Length"
INFER = "/inference.GRPCInferenceService/ModelInfer"

Placement = Mapping[str, Mapping[str, str | int]]  # by tensor: the parameters that say where in shared memory it is


class RequestFailed(CheckError):
    pass


@dataclass(frozen=True)
class Endpoint:
    url: str
    timeout: float
    headers: Mapping[str, str] = field(default_factory=dict)
    tls: bool = False
    ca_cert: Path | None = None
    client_cert: Path | None = None  # with its key, in one PEM file


class Client(ABC):
    """May be used from many threads."""

    protocol: Protocol

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def infer(self, model: str, version: int, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        with at(f"the {self.protocol} request failed"):
            return self.decode(self.send(self.encode(model, version, inputs, outputs, {})), outputs)

    def executions(self, model: str, version: int) -> dict[int, int]:
        """How often the model has run, by batch size."""
        batches = self.statistics(model, version).get("batch_stats", [])
        return {int(batch["batch_size"]): int(batch["compute_infer"].get("count", 0)) for batch in batches}

    def newest_version(self, model: str) -> int | None:
        """The one that a request with no version gets. None if the server does not say: a gateway may not."""
        try:
            return max(map(int, self._versions(model)), default=None)
        except RequestFailed:
            return None

    @abstractmethod
    def _versions(self, model: str) -> Sequence[str]: ...

    @abstractmethod
    def encode(self, model: str, version: int, inputs: Arrays, outputs: Sequence[str], shared: Placement) -> Any: ...

    @abstractmethod
    def send(self, request: Any) -> Any: ...

    @abstractmethod
    def decode(self, answer: Any, outputs: Sequence[str]) -> Arrays: ...

    @abstractmethod
    def server_version(self) -> str: ...

    @abstractmethod
    def statistics(self, model: str, version: int) -> Any: ...

    @abstractmethod
    def register(self, region: str, size: int) -> None: ...

    @abstractmethod
    def unregister(self, region: str) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass


class GrpcClient(Client):
    protocol = "grpc"

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._channel = self.open_channel(grpc)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self.metadata = tuple((name.lower(), value) for name, value in endpoint.headers.items())

    def open_channel(self, api: Any) -> Any:
        """With grpc or grpc.aio."""
        endpoint = self.endpoint
        options = [(f"grpc.max_{way}_message_length", 2**31 - 1) for way in ("send", "receive")]
        options.append(("grpc.enable_http_proxy", 0))  # gRPC would send even loopback traffic through http_proxy
        if not endpoint.tls:
            return api.insecure_channel(endpoint.url, options)
        roots, own = (path and path.read_bytes() for path in (endpoint.ca_cert, endpoint.client_cert))
        return api.secure_channel(endpoint.url, grpc.ssl_channel_credentials(roots, own, own), options)

    def _call(self, method: Any, request: object) -> Any:
        try:
            return method(request, self.endpoint.timeout, self.metadata)
        except grpc.RpcError as error:
            raise RequestFailed(error.details()) from error

    def encode(self, model: str, version: int, inputs: Arrays, outputs: Sequence[str], shared: Placement) -> bytes:
        request = messages.ModelInferRequest(model_name=model, model_version=str(version))
        for name, array in inputs.items():
            request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
            request.raw_input_contents.extend([] if shared else [_raw(array)])
        for name in outputs:
            request.outputs.add(name=name)
        for tensor in (*request.inputs, *request.outputs):
            for key, value in shared.get(tensor.name, {}).items():
                setattr(tensor.parameters[key], "string_param" if isinstance(value, str) else "int64_param", value)
        return bytes(request.SerializeToString())

    def send(self, request: bytes) -> Any:
        return self._call(self._channel.unary_unary(INFER), request)

    def decode(self, answer: bytes, outputs: Sequence[str]) -> Arrays:
        return _arrays(tritonclient.grpc.InferResult(messages.ModelInferResponse.FromString(answer)), outputs)

    def server_version(self) -> str:
        return str(self._call(self._stub.ServerMetadata, messages.ServerMetadataRequest()).version)

    def _versions(self, model: str) -> Sequence[str]:
        return list(self._call(self._stub.ModelMetadata, messages.ModelMetadataRequest(name=model)).versions)

    def statistics(self, model: str, version: int) -> Any:
        answer = self._call(
            self._stub.ModelStatistics, messages.ModelStatisticsRequest(name=model, version=str(version))
        )
        return json_format.MessageToDict(answer, preserving_proto_field_name=True)["model_stats"][0]

    def register(self, region: str, size: int) -> None:
        request = messages.SystemSharedMemoryRegisterRequest(name=region, key=f"/{region}", byte_size=size)
        self._call(self._stub.SystemSharedMemoryRegister, request)

    def unregister(self, region: str) -> None:
        self._call(self._stub.SystemSharedMemoryUnregister, messages.SystemSharedMemoryUnregisterRequest(name=region))

    def close(self) -> None:
        self._channel.close()


@dataclass(frozen=True)
class HttpRequest:
    method: str
    host: str
    path: str
    body: bytes | None
    headers: Mapping[str, str]

    @functools.cached_property
    def on_the_wire(self) -> bytes:
        headers = {"host": self.host} | {name.lower(): value for name, value in self.headers.items()}
        headers["content-length"] = str(len(self.body or b""))
        lines = [f"{self.method} {self.path} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        return "\r\n".join(lines).encode("latin-1") + (self.body or b"")


def http_answer(status: int, body: bytes, header_length: str | None) -> tuple[bytes, str | None]:
    if status != 200:
        raise RequestFailed(f"{status} {body[:2000].decode(errors='replace')}")
    return body, header_length


class HttpClient(Client):
    protocol = "http"

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.tls = ssl.create_default_context(cafile=endpoint.ca_cert) if endpoint.tls else None
        if self.tls and endpoint.client_cert:
            self.tls.load_cert_chain(endpoint.client_cert)

    def encode(self, model: str, version: int, inputs: Arrays, outputs: Sequence[str], shared: Placement) -> Any:
        contents = {} if shared else {name: _raw(array) for name, array in inputs.items()}
        given = [
            {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": array.shape}
            | {"parameters": shared.get(name) or {"binary_data_size": len(contents[name])}}
            for name, array in inputs.items()
        ]
        wanted = [{"name": name, "parameters": shared.get(name) or {"binary_data": True}} for name in outputs]
        head = json.dumps({"inputs": given, "outputs": wanted}).encode()
        headers = {**self.endpoint.headers, HEADER_LENGTH: str(len(head))}
        path, body = f"/v2/models/{model}/versions/{version}/infer", b"".join([head, *contents.values()])
        return HttpRequest("POST", self.endpoint.url, path, body, headers)

    def send(self, request: HttpRequest) -> tuple[bytes, str | None]:
        url, timeout = self.endpoint.url, self.endpoint.timeout
        secure = self.tls and http.client.HTTPSConnection(url, timeout=timeout, context=self.tls)
        with closing(secure or http.client.HTTPConnection(url, timeout=timeout)) as connection:
            try:
                connection.request(request.method, request.path, request.body, request.headers)
                body = (response := connection.getresponse()).read()
            except (OSError, http.client.HTTPException) as error:
                raise RequestFailed(f"{type(error).__name__}: {error}") from error
        return http_answer(response.status, body, response.getheader(HEADER_LENGTH))

    def _json(self, path: str, body: object = None) -> Any:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        answer = self.send(HttpRequest(method, self.endpoint.url, path, content, self.endpoint.headers))[0]
        try:
            return json.loads(answer or "{}")
        except ValueError as error:
            raise RequestFailed(f"the answer to {path} is not JSON") from error

    def decode(self, answer: tuple[bytes, str | None], outputs: Sequence[str]) -> Arrays:
        codec = tritonclient.http.InferenceServerClient
        return _arrays(codec.parse_response_body(answer[0], header_length=answer[1]), outputs)

    def server_version(self) -> str:
        return str(self._json("/v2").get("version"))

    def _versions(self, model: str) -> Sequence[str]:
        return list(self._json(f"/v2/models/{model}").get("versions", ()))

    def statistics(self, model: str, version: int) -> Any:
        return self._json(f"/v2/models/{model}/versions/{version}/stats")["model_stats"][0]

    def register(self, region: str, size: int) -> None:
        self._json(f"/v2/systemsharedmemory/region/{region}/register", {"key": f"/{region}", "byte_size": size})

    def unregister(self, region: str) -> None:
        self._json(f"/v2/systemsharedmemory/region/{region}/unregister", {})


CLIENTS: dict[Protocol, type[GrpcClient | HttpClient]] = {"grpc": GrpcClient, "http": HttpClient}


def connect(endpoint: Endpoint, protocol: str | None) -> Client:
    """To a server that is running. With no protocol, by whichever it answers."""
    failures = []
    for name, kind in CLIENTS.items():
        if (protocol or name) == name:
            try:
                with closing(kind(dataclasses.replace(endpoint, timeout=min(endpoint.timeout, 10)))) as probe:
                    probe.server_version()
                return kind(endpoint)
            except RequestFailed as error:
                failures.append(f"\n  over {name}: {error}")
    raise MachineError(
        f"no Triton answers at {endpoint.url}{''.join(failures)}",
        "Check the port, its protocol and TLS, or leave out --url.",
    )


def _raw(array: Array) -> bytes:
    return bytes(serialize_byte_tensor(array).item()) if array.dtype.kind == "O" else array.tobytes()


def _arrays(result: Any, names: Sequence[str]) -> Arrays:
    return {name: array for name in names if (array := result.as_numpy(name)) is not None}
