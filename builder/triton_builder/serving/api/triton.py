"""Finds a Triton's tasks by their configs, and calls them over gRPC."""

import re
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import grpc
import numpy as np
from fastapi import Depends, Request
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from .errors import ApiError, TaskError
from .settings import TASK_KIND

Answer = dict[str, Any]  # one row: an array for each output

CONFIG_SECONDS = 5  # how long a task's config is trusted, since a deployment may change it
PART_SIZE = 2**22  # characters or bytes
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),  # the default would miss a restarted Triton for two minutes
]
# An error in a stream has no status, and the header that adds one, triton_grpc_error, can crash Triton 2.51 under
# overload. So for a request with this id, a task begins its error with the outcome: see tasks/runtime/server.py.
STREAM_ID = "triton-builder-api"
OUTCOMES = {"bad_request": 400, "unavailable": 503, "cancelled": 503, "failed": 500}
TRITON_IS_BUSY = re.compile("Exceeds maximum queue size|Server not ready|Request for unknown model|CANCELLED")
STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.CANCELLED: 503,  # by a Triton that is stopping
    grpc.StatusCode.NOT_FOUND: 503,  # a deployment has just replaced the version
}


@dataclass(frozen=True)
class Task:
    name: str
    kind: str
    inputs: dict[str, str]  # Triton's type of each, in the config's order
    max_rows: int
    is_decoupled: bool

    @property
    def medium(self) -> str:
        """The name of its main input, such as text, image or audio."""
        return next(iter(self.inputs))


class _VersionReplaced(ApiError):
    pass


class Triton:
    def __init__(self, url: str) -> None:
        self._channel = grpc.aio.insecure_channel(url, CHANNEL_OPTIONS)
        self._service = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._known: dict[str, tuple[Task, float]] = {}

    async def close(self) -> None:
        await self._channel.close()

    async def require_ready(self) -> None:
        with _as_api_error():
            if not (await self._service.ServerReady(service_pb2.ServerReadyRequest())).ready:
                raise ApiError(503, "Triton is not ready")

    async def tasks(self) -> list[Task]:
        with _as_api_error():
            index = await self._service.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True))
        found = [await self._find(name) for name in sorted({model.name for model in index.models})]
        return [task for task in found if task]

    async def task(self, name: str, kind: str | None = None) -> Task:
        task = await self._find(name)
        if task and kind in (None, task.kind):
            return task
        fitting = [one.name for one in await self.tasks() if kind in (None, one.kind)]
        others = (
            f"use {' or '.join(map(repr, fitting))}"
            if fitting
            else f"this server has no {kind or 'such'} task; build those of earlier releases again"
        )
        if task:
            raise ApiError(400, f"{name!r} is a task of the kind {task.kind}; {others}", "model")
        await self.require_ready()  # it may be loading
        raise ApiError(404, f"there is no task {name!a:.100}; {others}", "model")

    async def _find(self, name: str) -> Task | None:
        task, read_at = self._known.get(name, (None, 0.0))
        if task and time.monotonic() - read_at < CONFIG_SECONDS:
            return task
        try:
            config = (await self._service.ModelConfig(service_pb2.ModelConfigRequest(name=name))).config
        except (grpc.RpcError, UnicodeError):
            return None  # if Triton itself is down, the caller's next call says so
        if TASK_KIND not in config.parameters:
            return None
        task = Task(
            name=name,
            kind=config.parameters[TASK_KIND].string_value,
            inputs={one.name: model_config_pb2.DataType.Name(one.data_type) for one in config.input},
            max_rows=int(config.parameters["max_rows"].string_value),
            is_decoupled=config.model_transaction_policy.decoupled,
        )
        self._known[name] = task, time.monotonic()
        return task

    async def answers(
        self, task: Task, rows: Sequence[str | bytes], /, *, main: str | None = None, classes: int = 0, **options: Any
    ) -> list[Answer]:
        """Returns an answer for each value of the main input. An option goes with every row, unless it is None.

        `classes` asks Triton for so many of the best `scores`, each as SCORE:INDEX:LABEL.
        """
        try:
            return await self._answers_of_one_version(task, rows, main or task.medium, classes, options)
        except _VersionReplaced:
            return await self._answers_of_one_version(task, rows, main or task.medium, classes, options)

    async def _answers_of_one_version(
        self, task: Task, rows: Sequence[str | bytes], main: str, classes: int, options: Mapping[str, Any]
    ) -> list[Answer]:
        """One answer must never hold two models' vectors."""
        answers: list[Answer] = []
        version = None
        for part in _parts(rows, task.max_rows):
            request = _request(task, main, part, options)
            if classes:
                request.outputs.add(name="scores").parameters["classification"].int64_param = classes
            try:
                with _as_api_error():
                    response = await self._only_response(task, request)
            except TaskError as error:
                raise _renumbered(error, len(answers), len(part), len(rows)) from None
            if version not in (None, response.model_version):
                raise _VersionReplaced(503, "the task was replaced during the request; try again")
            version = response.model_version
            answers += _rows_of(response)
        return answers

    async def pieces(self, task: Task, main: str, value: str, **options: Any) -> AsyncGenerator[Answer, None]:
        """Yields a text as it grows. Closing the generator cancels the request."""
        request = _request(task, main, [value], options | {"stream": True})
        with _as_api_error():
            async with aclosing(self._responses(request)) as responses:
                async for response in responses:
                    yield _rows_of(response)[0]

    async def _only_response(self, task: Task, request: Any) -> Any:
        if not task.is_decoupled:
            return await self._service.ModelInfer(request)
        (response,) = [response async for response in self._responses(request)]
        return response

    async def _responses(self, request: Any) -> AsyncGenerator[Any, None]:
        request.id = STREAM_ID
        stream = self._service.ModelStreamInfer(iter([request]))
        errors = []
        try:
            async for message in stream:  # to its end, so that only a client that has left cancels it
                if message.error_message:
                    errors.append(message.error_message)
                else:
                    yield message.infer_response
        finally:
            stream.cancel()
        if errors:
            raise _stream_error(errors[0])


def _stream_error(message: str) -> TaskError:
    outcome, _, rest = message.partition(": ")
    if outcome in OUTCOMES:
        return TaskError(OUTCOMES[outcome], rest)
    return TaskError(503 if TRITON_IS_BUSY.search(message) else 500, message)


async def _triton_of(request: Request) -> Triton:
    triton: Triton = request.app.state.triton
    return triton


Connected = Annotated[Triton, Depends(_triton_of)]


@contextmanager
def _as_api_error() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise TaskError(STATUSES.get(error.code(), 500), error.details() or "") from None


def _renumbered(error: TaskError, before: int, sent: int, total: int) -> TaskError:
    """Names a bad row by its place in the client's request, of which the task has seen only a part."""
    named = re.match(r"row (\d+) of \d+: ", error.message)
    if error.status != 400 or total == 1 or not (named or sent == 1):
        return error
    row, problem = (int(named[1]), error.message[named.end() :]) if named else (1, error.message)
    return TaskError(400, f"row {before + row} of {total}: {problem}")


def _parts(rows: Sequence[str | bytes], max_rows: int) -> Iterator[Sequence[str | bytes]]:
    """Splits the rows into requests. Small ones save memory, since each is copied many times on its way."""
    start, size = 0, 0
    for index, row in enumerate(rows):
        if index > start and (index - start == max_rows or size + len(row) > PART_SIZE):
            yield rows[start:index]
            start, size = index, 0
        size += len(row)
    if rows:
        yield rows[start:]


def _request(task: Task, main: str, rows: Sequence[str | bytes], options: Mapping[str, Any]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=task.name)
    _add_input(request, task, main, rows, [len(rows), 1])
    for name, value in options.items():
        if value is None or value == []:
            continue
        if name not in task.inputs:
            raise ApiError(400, f"{name}: the task {task.name!r} does not support this field", name)
        values = value if isinstance(value, list) else [value]
        _add_input(request, task, name, values, [1, len(values)])
    return request


def _add_input(request: Any, task: Task, name: str, values: Sequence[Any], shape: list[int]) -> None:
    datatype = task.inputs[name].removeprefix("TYPE_").replace("STRING", "BYTES")
    request.inputs.add(name=name, datatype=datatype, shape=shape)
    if datatype == "BYTES":
        encoded = [value.encode() if isinstance(value, str) else value for value in values]
        content = b"".join(part for value in encoded for part in (len(value).to_bytes(4, "little"), value))
    else:
        content = np.array(values, triton_to_np_dtype(datatype)).tobytes()
    request.raw_input_contents.append(content)


def _rows_of(response: Any) -> list[Answer]:
    columns = {}
    for output, content in zip(response.outputs, response.raw_output_contents, strict=True):
        if output.datatype == "BYTES":
            values = np.array([text.decode() for text in deserialize_bytes_tensor(content)], object)
        else:
            values = np.frombuffer(content, triton_to_np_dtype(output.datatype))
        columns[output.name] = values.reshape(tuple(output.shape))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
