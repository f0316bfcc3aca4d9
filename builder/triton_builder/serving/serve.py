"""Runs Triton on a repository."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from triton_builder.core.arguments import require_choice
from triton_builder.core.errors import InputError, machine_errors
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT, LOOPBACK, Server
from triton_builder.serving.launchers.choice import ServerChoice, launcher_for
from triton_builder.serving.repository.publish import Repository
from triton_builder.system.cache.store import cache_folder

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
    with ExitStack() as stack:
        with machine_errors():  # not around the caller's own block
            published = Repository(Path(repository))
            published.open()
            if not published.folders():
                raise InputError(f"{published.root} holds no model", "Run triton-builder build first.")
            manifests = published.manifests()
            launcher = launcher_for(manifests.values(), server, cache_folder(), image)
            launching = launcher.launch(
                published.root,
                manifests,
                timeout=timeout,
                load_all=True,
                host=host,
                http_port=http_port,
                grpc_port=grpc_port,
                grace=GRACE,
            )
            running = stack.enter_context(launching)
        yield running
