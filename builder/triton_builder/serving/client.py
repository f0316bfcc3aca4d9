"""One interface to Triton over gRPC and HTTP, on tritonclient's asyncio clients."""

import dataclasses
import secrets
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import tritonclient.grpc.aio
import tritonclient.http.aio
from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2 as pb
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from triton_builder.core.cases import Arrays, joined
from triton_builder.core.errors import CheckError, InputError, MachineError, at
from triton_builder.formats.bounds import refusal_in
from triton_builder.serving.launchers.base import Protocol
from triton_builder.system.event_loop import wait_for

Placement = Mapping[str, tuple[str, int, int]]  # by tensor: shared-memory region, byte size and offset


class RequestFailed(CheckError):
    pass


class RequestRefused(RequestFailed):
    """The server blames the request. An error in a stream has no status, and counts as such."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    timeout: float
    headers: Mapping[str, str] = field(default_factory=dict)
    tls: bool = False
    ca_cert: Path | None = None
    client_cert: Path | None = None  # with its key, in one PEM file


@dataclass(frozen=True)
class Position:
    """A request's place in a sequence. The id 0 means none."""

    sequence_id: int = 0
    sequence_start: bool = False
    sequence_end: bool = False


def new_sequence(length: int) -> list[Position]:
    """Returns the positions of a sequence, under an id that no other client of the server is likely to have."""
    sequence_id = secrets.randbits(52) + 1  # JSON carries no more exactly
    return [Position(sequence_id, step == 0, step == length - 1) for step in range(length)]


@dataclass(frozen=True)
class Request:
    """An encoded inference request, which can be sent any number of times."""

    model: str
    version: str
    inputs: list[Any]
    outputs: list[Any]
    position: Position = Position()
    decoupled: bool = False


class Client:
    """A Triton client that any thread may use. Its coroutines run on the package's event loop."""

    protocol: Protocol
    _library: Any
    _options: Mapping[str, Any] = {}  # for every call
    _headers: Mapping[str, str] = {}
    _as_json: Mapping[str, Any] = {}  # for calls that return metadata

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._triton = wait_for(self._connect())

    async def _connect(self) -> Any:
        raise NotImplementedError

    def request(self, model: str, version: int, inputs: Arrays, outputs: Sequence[str], shared: Placement) -> Request:
        given = [
            self._library.InferInput(name, list(one.shape), np_to_triton_dtype(one.dtype))
            for name, one in inputs.items()
        ]
        wanted = [self._library.InferRequestedOutput(name) for name in outputs]
        for tensor in (*given, *wanted) if shared else ():
            tensor.set_shared_memory(*shared[tensor.name()])
        for tensor in () if shared else given:
            tensor.set_data_from_numpy(inputs[tensor.name()])
        return Request(model, str(version), given, wanted)

    async def send(self, request: Request) -> list[Any]:
        """Returns the responses, which are one unless the model is decoupled."""
        return [response async for response in self.responses(request)]

    async def responses(self, request: Request) -> AsyncIterator[Any]:
        """Yields each response as it comes."""
        if request.decoupled:
            raise InputError(
                f"{request.model} is decoupled, so it answers only over gRPC",
                "Use the server's gRPC port, 8001 by default.",
            )
        arguments = request.model, request.inputs, request.version, request.outputs
        yield await self._call("infer", *arguments, **vars(request.position))

    def decode(self, responses: Sequence[Any], outputs: Sequence[str]) -> Arrays:
        each = [{name: array for name in outputs if (array := one.as_numpy(name)) is not None} for one in responses]
        try:
            return joined(each)
        except ValueError as error:
            raise RequestFailed(f"its responses cannot be joined along their last axis: {error}") from error

    def infer(
        self,
        model: str,
        version: int,
        inputs: Arrays,
        outputs: Sequence[str],
        position: Position | None = None,
        *,
        decoupled: bool = False,
    ) -> Arrays:
        request = dataclasses.replace(
            self.request(model, version, inputs, outputs, {}), position=position or Position(), decoupled=decoupled
        )
        with at(f"the {self.protocol} request failed"):
            return self.decode(wait_for(self.send(request)), outputs)

    def server_version(self) -> str:
        return str(self._metadata("get_server_metadata").get("version"))

    def newest_version(self, model: str) -> int | None:
        """Returns the version that serves unversioned requests, or None if the server (or a gateway) does not say."""
        try:
            return max(map(int, self._metadata("get_model_metadata", model).get("versions", ())), default=None)
        except RequestFailed:
            return None

    def ready_models(self) -> list[str]:
        index = self._metadata("get_model_repository_index")
        models = index.get("models", []) if isinstance(index, dict) else index
        return sorted({model["name"] for model in models if model.get("state") == "READY"})

    def config(self, model: str) -> pb.ModelConfig:
        fields = self._metadata("get_model_config", model)
        return json_format.ParseDict(fields.get("config", fields), pb.ModelConfig(), ignore_unknown_fields=True)

    def statistics(self, model: str, version: int) -> Any:
        return self._metadata("get_inference_statistics", model, str(version))["model_stats"][0]

    def executions(self, model: str, version: int) -> dict[int, int]:
        """How often the model has run, by batch size."""
        batches = self.statistics(model, version).get("batch_stats", [])
        return {int(batch["batch_size"]): int(batch["compute_infer"].get("count", 0)) for batch in batches}

    def register(self, region: str, size: int) -> None:
        wait_for(self._call("register_system_shared_memory", region, f"/{region}", size))

    def unregister(self, region: str) -> None:
        wait_for(self._call("unregister_system_shared_memory", region))

    def close(self) -> None:
        wait_for(self._triton.close())

    def _metadata(self, method: str, *arguments: object) -> Any:
        return wait_for(self._call(method, *arguments, **self._as_json))

    async def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        call = getattr(self._triton, method)(*arguments, headers=self._all_headers, **self._options, **keywords)
        with _as_failed_request():
            return await call

    @property
    def _all_headers(self) -> dict[str, str]:
        return {**self._headers, **{name.lower(): value for name, value in self.endpoint.headers.items()}}


@contextmanager
def _as_failed_request() -> Iterator[None]:
    try:
        yield
    except InferenceServerException as error:
        if refusal := refusal_in(error.message()):  # Triton gives any error of a model the status 500
            raise RequestRefused(refusal) from error
        status = f"{error.status()} " if str(error.status()).isdecimal() else ""
        kind = RequestRefused if error.status() in ("400", "StatusCode.INVALID_ARGUMENT", None) else RequestFailed
        raise kind(f"{status}{error.message()[:2000]}") from error
    except (TimeoutError, aiohttp.ClientError, OSError, ValueError) as error:  # ValueError: not JSON
        raise RequestFailed(f"{type(error).__name__}: {str(error) or 'timed out'}") from error


class GrpcClient(Client):
    protocol = "grpc"
    _library = tritonclient.grpc.aio
    _as_json = {"as_json": True}

    async def _connect(self) -> Any:
        endpoint = self.endpoint
        self._options = {"client_timeout": endpoint.timeout}
        options = [(f"grpc.max_{way}_message_length", 2**31 - 1) for way in ("send", "receive")]
        options.append(("grpc.enable_http_proxy", 0))  # gRPC would send even loopback traffic through http_proxy
        return self._library.InferenceServerClient(
            endpoint.url,
            ssl=endpoint.tls,
            root_certificates=endpoint.ca_cert,
            private_key=endpoint.client_cert,
            certificate_chain=endpoint.client_cert,
            channel_args=options,
        )

    async def responses(self, request: Request) -> AsyncIterator[Any]:
        """Sends a decoupled model's request on a stream of its own, which the server ends after the last response."""
        if not request.decoupled:
            async for response in super().responses(request):
                yield response
            return

        async def requests() -> AsyncIterator[dict[str, Any]]:
            model = {"model_name": request.model, "model_version": request.version}
            yield {**model, "inputs": request.inputs, "outputs": request.outputs, **vars(request.position)}

        stream = self._triton.stream_infer(requests(), self.endpoint.timeout, self._all_headers)
        try:
            with _as_failed_request():
                async for response, error in stream:
                    if error:
                        raise error
                    yield response
        finally:
            stream.cancel()


class HttpClient(Client):
    protocol = "http"
    _library = tritonclient.http.aio
    _headers = {"accept-encoding": "identity"}  # aiohttp would ask for gzip, and a measurement would include that

    async def _connect(self) -> Any:
        endpoint = self.endpoint
        tls = ssl.create_default_context(cafile=endpoint.ca_cert) if endpoint.tls else None
        if tls and endpoint.client_cert:
            tls.load_cert_chain(endpoint.client_cert)
        return self._library.InferenceServerClient(
            endpoint.url, conn_limit=0, conn_timeout=endpoint.timeout, ssl=endpoint.tls, ssl_context=tls or True
        )


CLIENTS: dict[Protocol, type[Client]] = {"grpc": GrpcClient, "http": HttpClient}


def connect(endpoint: Endpoint, protocol: str | None) -> Client:
    """Connects to a running server. With no protocol given, it uses the first that the server answers."""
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
