"""The sockets that the API answers on."""

import socket

from triton_builder.serving.api import app
from triton_builder.serving.launchers.base import listen


def test_a_response_is_not_held_back_until_its_headers_are_acknowledged(monkeypatch):
    monkeypatch.setattr(app._Server, "run", lambda *_, **__: None)
    with listen("127.0.0.1", 0, "--port") as listener:
        app.run("127.0.0.1:1", listener)
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
