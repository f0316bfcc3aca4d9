"""Starts the API on this machine: beside a launched Triton, or in the foreground for one that is running."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from triton_builder.core.arguments import split_url
from triton_builder.core.errors import MachineError, needs_extra
from triton_builder.serving.api.settings import FINISH_SECONDS
from triton_builder.serving.launchers.base import Process, listen, url_of, wait_until_ready
from triton_builder.system.processes import ending_of, import_path, supervised

CONNECT_SECONDS = 10


def require_api() -> None:
    with needs_extra("api", "the API"):
        import fastapi  # noqa: F401
        import python_multipart  # noqa: F401
        import uvicorn  # noqa: F401


@contextmanager
def api_beside(grpc_url: str, listener: socket.socket, timeout: float) -> Iterator[tuple[str, Process]]:
    """Yields the API's address and its process, once it answers. It takes the listener over."""
    url = url_of(*listener.getsockname()[:2])
    command = [sys.executable, "-P", "-m", "triton_builder.serving.api", grpc_url, str(listener.fileno())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_path())}
    started = supervised(
        command, cwd=Path.cwd(), env=environment, grace=FINISH_SECONDS + 1, pass_fds=[listener.fileno()]
    )
    with started as (child, output):
        listener.close()  # or clients could still connect once the API has stopped
        process = Process("the API", lambda: ending_of(child), output)
        wait_until_ready(process, f"http://{url}/health", timeout)
        yield url, process


def run_api(url: str, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Serves until SIGTERM or Ctrl-C. `on_ready` gets the address."""
    from triton_builder.serving.client import Endpoint, connect  # slow to import

    require_api()
    from triton_builder.serving.api.app import run

    _, address = split_url(url, "grpc")
    try:
        with closing(connect(Endpoint(address, CONNECT_SECONDS), "grpc")):
            pass
    except MachineError as error:
        raise MachineError(error.message, "Give --url the gRPC port of a running Triton, 8001 by default.") from None
    with listen(host, port, "--port") as listener:
        on_ready(url_of(*listener.getsockname()[:2]))
        run(address, listener)
