"""Requests that outlast the API's time to stop."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import fastapi
import requests

from helpers import wait_for
from triton_builder.serving.api import app
from triton_builder.serving.api.events import streamed
from triton_builder.serving.api.gate import Gate


def test_each_gets_an_error_that_its_client_retries(monkeypatch, caplog):
    monkeypatch.setattr(app, "FINISH_SECONDS", 1.5)
    stalling, arrived = fastapi.FastAPI(), []

    async def pieces():
        yield "first"
        await asyncio.Future()

    @stalling.post("/{kind}")
    async def stall(kind: str):
        arrived.append(kind)
        return await (streamed(pieces(), lambda piece: [piece], "/") if kind == "stream" else asyncio.Future())

    server = app._Server(Gate(stalling, key=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
        whole, stream = (pool.submit(requests.post, f"{url}/{kind}", timeout=60) for kind in ("whole", "stream"))
        wait_for(lambda: len(arrived) == 2)
        server.should_exit = True
        first, last = (json.loads(event.removeprefix("data: ")) for event in stream.result().text.split("\n\n")[:-1])
    assert (whole.result().status_code, whole.result().headers["Retry-After"]) == (503, "1")
    assert (first, last) == ("first", whole.result().json())
    assert "2 unfinished requests" in caplog.text
