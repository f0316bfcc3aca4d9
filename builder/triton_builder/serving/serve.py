"""Runs Triton on a repository, and the API in front of it if there is a task."""

import dataclasses
import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from triton_builder.core.arguments import require_choice
from triton_builder.core.errors import BuilderError, InputError, machine_errors
from triton_builder.serving.api.with_triton import API_PORT
from triton_builder.serving.api_process import api_beside, require_api
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT, LOOPBACK, Ports, Server, listen
from triton_builder.serving.launchers.choice import ServerChoice, launcher_for
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.settings import has_task
from triton_builder.system.cache.store import cache_folder

log = logging.getLogger(__name__)

TRITON_EXIT_SECONDS = 8  # after the tasks have finished their requests
FAILED_REQUEST = re.compile(r'request failed: (.*?)"?$')  # as the tasks, the embedded back ends and the API log it


@contextmanager
def serve(
    repository: str | os.PathLike[str],
    *,
    server: ServerChoice = "auto",
    image: str | None = None,
    host: str = LOOPBACK,
    http_port: int = 0,
    grpc_port: int = 0,
    metrics_port: int = 0,
    api_host: str | None = None,
    api_port: int | None = 0,
    api: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
) -> Iterator[Server]:
    """Triton runs, with every model ready, for the length of the `with` block.

    Port 0 takes a free one. An `api_port` of None takes the usual one if it can.
    """
    require_choice("server", server, ServerChoice)
    with ExitStack() as stack:
        with machine_errors():  # not around the caller's own block
            published = Repository(Path(repository))
            published.open()
            if not published.folders():
                raise InputError(f"{published.root} holds no model", "Run triton-builder build first.")
            manifests = published.manifests()
            has_api = api and has_task(manifests.values()) and _can_run_api()
            listener = stack.enter_context(_api_listener(api_host or host, api_port)) if has_api else None
            launcher = launcher_for(manifests.values(), server, cache_folder(), image)
            ports = Ports(host, http_port, grpc_port, metrics_port)
            launching = launcher.launch(
                published.root, manifests, timeout=timeout, load_all=True, ports=ports, grace=TRITON_EXIT_SECONDS
            )
            running = stack.enter_context(launching)
            if listener:
                url, process = stack.enter_context(api_beside(running.grpc_url, listener, timeout))
                running = dataclasses.replace(running, api_url=url, processes=[*running.processes, process])
        for process in running.processes:
            process.output.listeners.append(_report_failed_request)
        yield running


def _api_listener(host: str, port: int | None) -> socket.socket:
    if port is None:
        with suppress(InputError):
            return listen(host, API_PORT, "--api-port")
    return listen(host, port or 0, "--api-port")


def _can_run_api() -> bool:
    try:
        require_api()
    except BuilderError as error:
        log.warning("%s, so only Triton is served. %s", error.message, error.fix)
        return False
    return True


def _report_failed_request(line: str) -> None:
    if found := FAILED_REQUEST.search(line):
        log.warning("request failed: %s", found[1].replace('\\"', '"'))
