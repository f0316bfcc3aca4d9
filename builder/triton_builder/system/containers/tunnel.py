"""Reaches a container's port through the engine's API, when the engine's loopback is not this machine's."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import docker
from docker.utils.socket import frames_iter

from triton_builder.system.containers.lease import Container

log = logging.getLogger(__name__)

# It waits for a first line, since the SDK would lose bytes that arrive together with the engine's HTTP reply.
RELAY = 'read; exec 3<>"/dev/tcp/127.0.0.1/$0" || exit; cat <&3 & cat >&3 <&0 & wait -n; kill $(jobs -p)'


@contextmanager
def reachable(container: Container, port: int, address: tuple[str, int]) -> Iterator[None]:
    """Relays `address` to the container's `port` if needed.

    The engine has published the port at `address`. If that is still free here, it did so on another machine.
    """
    try:
        listener = socket.create_server(address)
    except OSError:
        listener = None
    if listener is None:
        yield
        return
    log.debug("the engine is not on this machine's network: relaying port %d through its API", port)
    with listener:
        threading.Thread(target=_accept, args=(listener, container, port), daemon=True).start()
        try:
            yield
        finally:
            _hang_up(listener)


def _accept(listener: socket.socket, container: Container, port: int) -> None:
    with suppress(OSError):
        while True:
            client, _ = listener.accept()
            threading.Thread(target=_relay, args=(client, container, port), daemon=True).start()


def _relay(client: socket.socket, container: Container, port: int) -> None:
    api = container.engine.api
    # A relay that breaks shows as a closed connection, which the client reports.
    with client, suppress(OSError, ValueError, docker.errors.DockerException):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = api.exec_create(container.id, ["bash", "-c", RELAY, str(port)], stdin=True)
        stream = api.exec_start(process["Id"], socket=True)
        raw = getattr(stream, "_sock", stream)
        threading.Thread(target=_send, args=(client, raw), daemon=True).start()
        try:
            for channel, data in frames_iter(stream, tty=False):
                if channel == docker.utils.socket.STDOUT:
                    client.sendall(data)
        finally:
            _hang_up(client)


def _send(client: socket.socket, raw: Any) -> None:
    with suppress(OSError):
        raw.sendall(b"\n")
        while data := client.recv(2**20):
            raw.sendall(data)
    _hang_up(raw)


def _hang_up(connection: Any) -> None:
    """Shuts a socket down. Unlike closing it, this wakes a thread that is blocked on it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
