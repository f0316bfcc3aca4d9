"""What every request passes first: the key and the limits. It also ends a request that is no longer wanted."""

import asyncio
import logging
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError
from .events import as_events
from .settings import MAX_BODY_BYTES

log = logging.getLogger(__name__)

MAX_REQUESTS = 1024  # under way
MAX_HELD_BYTES = 2**27  # of their bodies together
MAX_JSON_MARKS = 1_000_000  # brackets and commas: parsed, a value takes 30 times its few bytes
SECONDS_BETWEEN_CHUNKS = 60
OPEN_PATHS = ("/health", "/docs", "/redoc", "/openapi.json")


class Gate:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app = app
        self._key = key
        self._requests = 0
        self._bytes = 0
        self._running: set[asyncio.Future[None]] = set()
        self._has_given_up = False

    def give_up(self) -> None:
        """Ends the requests under way with an error that their clients retry."""
        log.warning("the API's time to stop is over: %d unfinished requests get an error", len(self._running))
        self._has_given_up = True
        for work in self._running:
            work.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["path"] in OPEN_PATHS and scope["method"] == "GET"):
            await self._app(scope, receive, send)
            return
        chunks: list[bytes] = []
        held = 0
        self._requests += 1
        try:
            headers = Headers(scope=scope)
            self._require_key(headers)
            self._require_room(int(headers.get("content-length", 0)), held=0)  # by its declared size
            while (message := await _next_chunk(receive))["type"] == "http.request":
                chunk = message.get("body", b"")
                self._require_room(len(chunk), held)
                chunks.append(chunk)
                held += len(chunk)
                self._bytes += len(chunk)
                if not message.get("more_body"):
                    _require_few_values(headers, chunks)
                    await self._run_while_wanted(scope, chunks, receive, send)
                    return
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
        finally:
            self._requests -= 1
            self._bytes -= held

    def _require_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode("latin-1"), (self._key or "").encode())
        if self._key and not (scheme.lower() == "bearer" and is_right):
            raise ApiError(401, "the API key is missing or wrong; send it as Authorization: Bearer KEY")

    def _require_room(self, more: int, held: int) -> None:
        if held + more > MAX_BODY_BYTES:
            raise ApiError(413, f"the request is larger than the limit, {MAX_BODY_BYTES} bytes")
        if self._requests > MAX_REQUESTS or self._bytes + more > MAX_HELD_BYTES:
            raise ApiError(503, "the API is overloaded; try again")

    async def _run_while_wanted(self, scope: Scope, chunks: list[bytes], receive: Receive, send: Send) -> None:
        has_started = has_answered = False

        async def replay() -> Message:
            if not chunks:
                await asyncio.Future()  # the app is cancelled when its client leaves, so it need not be told
            return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

        async def send_and_note(message: Message) -> None:
            nonlocal has_started, has_answered
            has_started = True
            has_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def cancel_when_the_client_leaves() -> None:
            await receive()
            if not has_answered:
                work.cancel()

        work = asyncio.ensure_future(self._app(scope, replay, send_and_note))
        watch = asyncio.ensure_future(cancel_when_the_client_leaves())
        self._running.add(work)
        try:
            with suppress(asyncio.CancelledError):
                await work
        finally:
            watch.cancel()
            self._running.discard(work)
        if self._has_given_up and not has_answered:
            stopped = ApiError(503, "the server stopped before it could finish this request; try again")
            if not has_started:
                raise stopped
            # Its status has been sent, so it is a stream, which ends with an error event.
            await send({"type": "http.response.body", "body": as_events([stopped.body(scope["path"])]).encode()})


async def _next_chunk(receive: Receive) -> Message:
    """A stalled upload must not keep its share of the limits for ever."""
    try:
        return await asyncio.wait_for(receive(), SECONDS_BETWEEN_CHUNKS)
    except asyncio.TimeoutError:  # noqa: UP041 - not the built-in one before Python 3.11
        raise ApiError(408, f"no more of the request came for {SECONDS_BETWEEN_CHUNKS} seconds") from None


def _require_few_values(headers: Headers, chunks: list[bytes]) -> None:
    if "json" not in headers.get("content-type", "json").lower():
        return
    if sum(chunk.count(mark) for chunk in chunks for mark in (b",", b"[", b"{")) > MAX_JSON_MARKS:
        raise ApiError(413, f"the JSON has more brackets and commas than the limit, {MAX_JSON_MARKS}")
