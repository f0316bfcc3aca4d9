"""Decides whether a task takes a further request: not if it holds too many, and not while the server stops."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .interfaces import Unavailable

MAX_QUEUED_BYTES = 2**28
# Names a file. Whoever stops the server writes to it, and then waits for its lock: see serving/api/with_triton.py.
DRAIN_VARIABLE = "TRITON_BUILDER_DRAIN"


class Admission:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._lock = threading.Lock()  # one thread admits requests, and another ends them
        self._bytes = 0
        self.requests = 0

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Counts a request of so many bytes as under way, or raises Unavailable."""
        with _delaying_the_stop():
            with self._lock:
                if self.requests >= self._max_requests or self._bytes + size > MAX_QUEUED_BYTES:
                    raise Unavailable(f"the task is overloaded, with {self.requests} requests under way; try again")
                self.requests += 1
                self._bytes += size
            try:
                yield
            finally:
                with self._lock:
                    self.requests -= 1
                    self._bytes -= size


@contextmanager
def _delaying_the_stop() -> Iterator[None]:
    if not (path := os.environ.get(DRAIN_VARIABLE)):
        yield
        return
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        if os.fstat(file.fileno()).st_size:
            raise Unavailable("the server is stopping; try again")
        yield
