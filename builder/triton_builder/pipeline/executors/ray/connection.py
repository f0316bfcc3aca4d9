"""Connects to a Ray cluster that is running."""

import logging
import os
import re
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

from triton_builder.core.errors import InputError, MachineError

SECONDS_TO_ANSWER = 10
ATTEMPTS = 4


@contextmanager
def connected(ray: Any, address: str, environment: Mapping[str, object]) -> Iterator[None]:
    """Connects to Ray for the block. On exit, it ends the job and any tasks that still run."""
    if ray.is_initialized():
        raise InputError(
            "this process is connected to Ray already, and a build needs a job of its own for the project's code",
            "Call ray.shutdown() first.",
        )
    if address != "auto":
        _require_answer(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        _join(ray, address, environment)
    except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise MachineError(
            f"cannot join the Ray cluster at {address}: {str(error).strip()[:500]}",
            "Ray's version, Python's and any token must be the cluster's. From outside it, use ray://HOST:10001.",
        ) from error
    try:
        with redirect_stdout(sys.stderr):  # Ray logs lost workers to stdout, which is reserved for the report
            yield
    finally:
        ray.shutdown()


def _join(ray: Any, address: str, environment: Mapping[str, object]) -> None:
    """Under ray://, the head forks a server for each client, and now and then that dies of a race in gRPC."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            ray.init(address, runtime_env=dict(environment), logging_level=logging.ERROR, log_to_driver=False)
            return
        except ConnectionAbortedError as error:
            is_of_packages = "_create_runtime_env" in str(error)  # the message is the head's traceback
            if is_of_packages or attempt == ATTEMPTS:
                raise
            ray.shutdown()


def _require_answer(address: str) -> None:
    """Raises if nothing listens at the address. Ray itself would retry for many minutes."""
    found = re.fullmatch(r"(?:ray://)?([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise InputError(
            f"'{address}' is not the address of a Ray cluster", "Write HOST:PORT, ray://HOST:PORT or auto."
        )
    try:
        socket.create_connection((found[1].strip("[]"), int(found[2])), SECONDS_TO_ANSWER).close()
    except OSError as error:
        raise MachineError(f"no Ray cluster answers at {address}: {error}", "Start one, or leave out --ray.") from error
