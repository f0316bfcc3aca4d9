"""Reaches a Triton: the running one that `--url` names, or one that is launched for the purpose."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from triton_builder.core.arguments import require_choice, split_url
from triton_builder.core.errors import InputError
from triton_builder.core.manifest import Manifest
from triton_builder.serving.client import Client, Endpoint, GrpcClient, connect
from triton_builder.serving.launchers.base import Protocol
from triton_builder.serving.launchers.choice import ServerChoice, launcher_for
from triton_builder.system.cache.store import cache_folder


def require_one_server(server: ServerChoice, image: str | None, url: str | None, protocol: Protocol | None) -> None:
    require_choice("server", server, ServerChoice)
    require_choice("protocol", protocol or "grpc", Protocol)
    if (url and (server != "auto" or image)) or (protocol and not url):
        raise InputError("--url names a running Triton: it goes with --protocol, and not with --server or --image")


def connected(url: str, protocol: Protocol | None, timeout: float) -> closing[Client]:
    scheme, address = split_url(url, "grpc", "http")
    return closing(connect(Endpoint(address, timeout), protocol or scheme))


@contextmanager
def launched(
    root: Path, manifests: Mapping[str, Manifest], server: ServerChoice, image: str | None, timeout: float
) -> Iterator[Client]:
    """Yields a client of a Triton that runs these models for the length of the block."""
    launcher = launcher_for(manifests.values(), server, cache_folder(), image)
    with (
        launcher.launch(root, manifests, timeout=timeout) as running,
        closing(GrpcClient(Endpoint(running.grpc_url, timeout))) as client,
    ):
        yield client
