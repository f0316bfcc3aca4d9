"""Lists and prunes the contents of the cache."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from triton_builder.core.contract import Frozen
from triton_builder.system.cache.locking import alone_in
from triton_builder.system.cache.store import Cache

DAY = 24 * 3600
HEX = "[0-9a-f]" * 8
# By the names that the cache gives, since a user's own files may lie in the same folder.
PARTS = {
    "models": f"models/{HEX * 8}/{HEX * 4}",
    "artifacts": f"artifacts/{HEX * 8}/{HEX * 4}",
    "hints": f"hints/{HEX * 4}",
    "downloads": f"downloads/{HEX * 4}*",
    "modules": f"modules/{HEX * 4}",
    "failures": f"failures/*-{HEX}",
    "timings": f"timings/{HEX * 4}",
    "scratch": "scratch/tmp*",
    "server": "server/triton-*",
}


class Item(Frozen):
    part: str
    path: Path
    bytes: int
    idle_days: float


def items_in(cache: Cache) -> list[Item]:
    """Lists the cache's items, the most recently used first."""
    items = []
    for part, pattern in PARTS.items():
        for path in cache.folder.glob(pattern):
            with suppress(FileNotFoundError):  # a build may be moving it
                stats = [os.lstat(file) for file in (path, *path.rglob("*"))]
                idle = (time.time() - max(stat.st_mtime for stat in stats)) / DAY
                size = sum(stat.st_size // stat.st_nlink for stat in stats)  # entries share files by hard links
                items.append(Item(part=part, path=path, bytes=size, idle_days=idle))
    return sorted(items, key=lambda item: item.idle_days)


def prune(cache: Cache, *, older_than_days: float, max_bytes: int | None = None) -> list[Item]:
    """Removes items that are too old or over the size limit, and returns them. It waits for running builds."""
    with alone_in(cache.folder):
        return _prune(cache, older_than_days, max_bytes)


def _prune(cache: Cache, older_than_days: float, max_bytes: int | None) -> list[Item]:
    removed, total = [], 0
    for item in items_in(cache):
        if item.part == "server":
            continue  # one download, and it may be running
        if item.part == "scratch":
            goes = item.idle_days > 1  # before that, it may belong to a running build
        else:
            total += item.bytes
            goes = item.idle_days >= older_than_days or (max_bytes is not None and total > max_bytes)
        if goes:
            if item.path.is_dir():
                shutil.rmtree(item.path)
            else:
                item.path.unlink()
            removed.append(item)
    for key in (*cache.models.folder.glob(HEX * 8), *cache.artifacts.folder.glob(HEX * 8)):
        with suppress(OSError):
            key.rmdir()
    return removed
