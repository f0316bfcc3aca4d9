"""Runs Triton on a repository."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triton_builder.cache.store import cache_folder
from triton_builder.errors import InputError
from triton_builder.jobs.arguments import require_choice
from triton_builder.repository.publish import Repository
from triton_builder.serving.launchers import ServerChoice, launcher_for
from triton_builder.serving.server import DEFAULT_TIMEOUT, LOOPBACK, Server

GRACE = 8  # seconds for requests under way; container engines allow 10 before they kill


@contextmanager
def serve(
    repository: str | os.PathLike[str],
    *,
    server: ServerChoice = "auto",
    image: str | None = None,
    host: str = LOOPBACK,
    http_port: int = 0,
    grpc_port: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> Iterator[Server]:
    """Triton runs, with every model ready, for the length of the `with` block. Port 0 takes a free one."""
    require_choice("server", server, ServerChoice)
    published = Repository(Path(repository))
    published.open()
    if not published.folders():
        raise InputError(f"{published.root} holds no model", "Run triton-builder build first.")
    manifests = published.manifests()
    launcher = launcher_for(manifests.values(), server, cache_folder(), image)
    launcher.require_can_serve(manifests)
    with launcher.launch(
        published.root, timeout=timeout, host=host, http_port=http_port, grpc_port=grpc_port, grace=GRACE
    ) as running:
        yield running
