"""Finds a container engine, and turns its failures into this package's errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import docker
import requests

from triton_builder.core.errors import MachineError

ANSWER_TIMEOUT = 5
CALL_TIMEOUT = 1800  # an engine may be silent for long while it copies gigabytes


class Engine:
    def __init__(self, client: docker.DockerClient) -> None:
        self.api: Any = client.api
        version = self.api.version()
        self.is_podman = any("Podman" in part["Name"] for part in version.get("Components", ()))
        self.name = f"{'Podman' if self.is_podman else 'Docker Engine'} {version['Version']}"
        self.api.timeout = CALL_TIMEOUT

    @property
    def is_local(self) -> bool:
        return bool(self.api.base_url == "http+docker://localhost")  # the SDK's name for any Unix socket

    @property
    def is_rootless(self) -> bool:
        return any("rootless" in option for option in self.api.info().get("SecurityOptions") or ())


def connect() -> Engine:
    """Connects to the engine of DOCKER_HOST or the Docker context, or else to Docker's socket and then Podman's."""
    candidates: list[str | None] = [None]
    if not (os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT")):
        sockets = (Path(folder, "podman/podman.sock") for folder in (os.environ.get("XDG_RUNTIME_DIR", "/run"), "/run"))
        candidates += [f"unix://{socket}" for socket in sockets if os.path.exists(socket)]
    failures = []
    for url in candidates:
        try:
            if url:
                return Engine(docker.DockerClient(url, timeout=ANSWER_TIMEOUT))
            return Engine(docker.from_env(timeout=ANSWER_TIMEOUT, use_ssh_client=True))
        except (docker.errors.DockerException, requests.RequestException) as error:
            failures.append(error)
    raise MachineError(
        f"no container engine answers at {os.environ.get('DOCKER_HOST') or 'the usual sockets'}: {_root(failures[-1])}",
        "Start Docker or `podman system service`, and set DOCKER_HOST if need be.",
    )


def find_engine() -> Engine | None:
    try:
        return connect()
    except MachineError:
        return None


@contextmanager
def asking_engine(to: str, fix: str = "") -> Iterator[None]:
    try:
        yield
    except (docker.errors.DockerException, requests.RequestException) as error:
        cause = getattr(error, "explanation", None) or error
        raise MachineError(f"the container engine could not {to}: {cause}", fix) from error


def _root(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
