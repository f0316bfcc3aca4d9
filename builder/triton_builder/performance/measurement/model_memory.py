"""Finds the memory that each loaded model takes."""

import collections
import re
from collections.abc import Iterable
from contextlib import suppress

import psutil

from triton_builder.serving.client import Client, RequestFailed

STUB = "triton_python_backend_stub"


def megabytes_by_model(client: Client, names: Iterable[str], server_pid: int | None) -> dict[str, float]:
    """Leaves out a model of which neither a process of its own nor Triton's statistics tell."""
    of_processes = _of_processes(server_pid) if server_pid else {}
    sizes = {name: of_processes.get(name) or _by_statistics(client, name) for name in names}
    return {name: round(size / 1e6, 1) for name, size in sizes.items() if size}


def _of_processes(server_pid: int) -> dict[str, int]:
    """On the embedded server each instance is a process. Memory that several share is split among them."""
    sizes = collections.Counter[str]()
    with suppress(psutil.Error):  # a server that has died is reported elsewhere
        for process in psutil.Process(server_pid).children(recursive=True):
            command = process.cmdline()
            if command and command[0].endswith(STUB):
                model = re.sub(r"_\d+_\d+$", "", command[-2])  # the instance's name is MODEL_GROUP_NUMBER
                sizes[model] += process.memory_full_info().pss
    return sizes


def _by_statistics(client: Client, name: str) -> int:
    """NVIDIA's back ends report what they allocate on a GPU."""
    try:
        used = client.statistics(name, client.newest_version(name) or 1).get("memory_usage", [])
    except RequestFailed:
        return 0
    return sum(int(part.get("byte_size", 0)) for part in used)
