"""Keeps `cache prune` and the jobs that use the cache apart."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from triton_builder.system.cache.store import cache_folder

log = logging.getLogger(__name__)

LOCK = "in-use.lock"


@contextmanager
def using_cache() -> Iterator[None]:
    """Any number of jobs may use it at once."""
    with _locked(cache_folder(), fcntl.LOCK_SH, "cache prune"):
        yield


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    with _locked(folder, fcntl.LOCK_EX, "the builds that use the cache"):
        yield


@contextmanager
def _locked(folder: Path, mode: int, holder: str) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # a folder that cannot be written is not pruned, and a job reports it in its own words
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / LOCK).open("a+b"))
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("waiting for %s to end", holder)
                fcntl.flock(file, mode)
        yield
