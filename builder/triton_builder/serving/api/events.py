"""Sends a growing text as server-sent events."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import Any

from fastapi.responses import StreamingResponse

from .errors import ApiError
from .triton import Answer


async def streamed(
    pieces: AsyncGenerator[Answer, None], events_of: Callable[[Answer], Iterable[Any]], path: str
) -> StreamingResponse:
    """It waits for the first piece, so that a refusal still gets its status. A later error is an event."""
    first = await anext(pieces)

    async def lines() -> AsyncIterator[str]:
        async with aclosing(pieces):
            try:
                yield as_events(events_of(first))
                async for piece in pieces:
                    yield as_events(events_of(piece))
            except ApiError as error:
                yield as_events([error.body(path)])
            else:
                yield "data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx would hold the pieces back
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)


def as_events(events: Iterable[Any]) -> str:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)
