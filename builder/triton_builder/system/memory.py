"""Finds out how much memory is free."""

from contextlib import suppress
from pathlib import Path

import psutil


def available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # in a container, the limit may be lower than the host's memory
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available
