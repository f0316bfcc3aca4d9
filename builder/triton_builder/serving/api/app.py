"""Puts the routes together, and serves them."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer

from . import cohere, errors, hub, openai_audio, openai_embeddings, openai_text
from .gate import Gate
from .settings import FINISH_SECONDS, key_from_environment
from .triton import Connected, Triton


def create_app(url: str, key: str | None) -> Gate:
    @asynccontextmanager
    async def connected(app: FastAPI) -> AsyncIterator[None]:
        app.state.triton = Triton(url)
        yield
        await app.state.triton.close()

    app = FastAPI(
        title="triton-builder",
        description="The tasks of a Triton server. `model` is a task's name.",
        version="1",
        lifespan=connected,
        responses={"4XX": {"description": "A refusal, whose message names the cause."}},  # in place of FastAPI's 422
        # Gate checks the key. This gives the page at /docs a field for it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if key else [],
    )
    app.get("/health")(health)
    app.get("/v1/models", tags=["OpenAI"])(list_models)
    app.get("/v1/models/{model}", tags=["OpenAI"])(retrieve_model)
    for module in (openai_embeddings, openai_text, openai_audio, cohere, hub):
        app.include_router(module.router)
    errors.handle_in(app)
    return Gate(app, key)


async def health(triton: Connected) -> dict[str, str]:
    """200 while Triton is ready, and else 503. It needs no key."""
    await triton.require_ready()
    return {"status": "ready"}


async def list_models(triton: Connected) -> dict[str, Any]:
    return {"object": "list", "data": [_as_model(task.name, task.kind) for task in await triton.tasks()]}


async def retrieve_model(model: str, triton: Connected) -> dict[str, Any]:
    return _as_model(model, (await triton.task(model)).kind)


def _as_model(name: str, kind: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "triton-builder", "task": kind}


class _Server(uvicorn.Server):
    def __init__(self, gate: Gate) -> None:
        config = uvicorn.Config(
            gate,
            # uvicorn would pick httptools if it is installed. That takes headers of any size, and drops the body of a
            # request that offers to go over to HTTP/2, as Java's client does.
            http="h11",
            proxy_headers=False,  # nothing here asks who the client is
            log_config=None,
            access_log=False,
            # Clients keep an idle connection for 5 s, and proxies for 60. Closing first could lose a request.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=FINISH_SECONDS,
        )
        super().__init__(config)
        self._gate = gate

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """At its timeout uvicorn drops the connections without a word, so their clients are told just before."""
        asyncio.get_running_loop().call_later(FINISH_SECONDS - 1, self._gate.give_up)
        await super().shutdown(sockets)


def run(url: str, listener: socket.socket) -> None:
    # A response's body follows its headers in a second write, which would wait 40 ms for the client to acknowledge the
    # first. Connections inherit this option, and asyncio sets it only for some kinds of socket.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    gate = create_app(url, key_from_environment())
    _Server(gate).run(sockets=[listener])
