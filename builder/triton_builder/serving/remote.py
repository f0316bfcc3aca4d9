"""Reaches the running Triton that `--url` names."""

from contextlib import closing

from triton_builder.core.arguments import require_choice, split_url
from triton_builder.core.errors import InputError
from triton_builder.serving.client import Client, Endpoint, connect
from triton_builder.serving.launchers.base import Protocol
from triton_builder.serving.launchers.choice import ServerChoice


def require_one_server(server: ServerChoice, image: str | None, url: str | None, protocol: Protocol | None) -> None:
    require_choice("server", server, ServerChoice)
    require_choice("protocol", protocol or "grpc", Protocol)
    if (url and (server != "auto" or image)) or (protocol and not url):
        raise InputError("--url names a running Triton: it goes with --protocol, and not with --server or --image")


def connected(url: str, protocol: Protocol | None, timeout: float) -> closing[Client]:
    scheme, address = split_url(url, "grpc", "http")
    return closing(connect(Endpoint(address, timeout), protocol or scheme))
