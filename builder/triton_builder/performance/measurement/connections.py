"""Connections for load. They run on one event loop, since threads spend more on the GIL than on requests."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import grpc
import httptools

from triton_builder.serving.client import (
    HEADER_LENGTH,
    INFER,
    Client,
    GrpcClient,
    HttpClient,
    HttpRequest,
    RequestFailed,
    http_answer,
)

Send = Callable[[Any], Awaitable[Any]]  # takes what the client encodes, and gives what it decodes


@asynccontextmanager
async def senders(client: Client, count: int) -> AsyncIterator[list[Send]]:
    """Each is for one request at a time."""
    if isinstance(client, GrpcClient):
        async with client.open_channel(grpc.aio) as channel:
            yield [functools.partial(_call, client, channel.unary_unary(INFER))] * count
        return
    assert isinstance(client, HttpClient)
    lines = [HttpLine(client) for _ in range(count)]
    try:
        yield [line.send for line in lines]
    finally:
        for line in lines:
            line.close()


async def _call(client: GrpcClient, infer: Any, request: bytes) -> Any:
    try:
        return await infer(request, timeout=client.endpoint.timeout, metadata=client.metadata)
    except grpc.RpcError as error:
        raise RequestFailed(error.details()) from error


class HttpLine:
    """A kept-alive connection, opened again when needed. aiohttp would cost more than a small model does."""

    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._transport: asyncio.Transport | None = None

    async def send(self, request: HttpRequest) -> tuple[bytes, str | None]:
        try:
            async with asyncio.timeout(self._client.endpoint.timeout):
                if self._transport is None or self._transport.is_closing():
                    address, tls = urlsplit(f"//{self._client.endpoint.url}"), self._client.tls
                    self._transport, self._reader = await asyncio.get_running_loop().create_connection(
                        _Reader, address.hostname or "", address.port or (443 if tls else 80), ssl=tls
                    )
                done = self._reader.expect()
                self._transport.write(request.on_the_wire)
                status, keep_alive = await done
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.close()
            raise RequestFailed(f"{type(error).__name__}: {str(error) or 'timed out'}") from error
        if not keep_alive:
            self.close()
        length = self._reader.headers.get(HEADER_LENGTH.lower().encode())
        return http_answer(status, b"".join(self._reader.body), length.decode() if length else None)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()
            self._transport = None


class _Reader(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self.expect().cancel()

    def expect(self) -> asyncio.Future[tuple[int, bool]]:
        """The status of the next answer, and whether the connection outlasts it."""
        self.headers: dict[bytes, bytes] = {}
        self.body: list[bytes] = []
        self._done: asyncio.Future[tuple[int, bool]] = asyncio.get_running_loop().create_future()
        return self._done

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(error)

    def connection_lost(self, error: Exception | None) -> None:
        if error is None and self.body and not self.headers.keys() & {b"content-length", b"transfer-encoding"}:
            self.on_message_complete()  # such a body ends with its connection
        self._fail(error or ConnectionError("the server closed the connection"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, part: bytes) -> None:
        self.body.append(part)

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200 and not self._done.done():
            self._done.set_result((status, self._parser.should_keep_alive()))

    def _fail(self, error: Exception) -> None:
        if not self._done.done():
            self._done.set_exception(error)
