"""Runs one event loop for the whole process, in a thread of its own.

gRPC's asyncio client misbehaves with several loops, and a caller such as a notebook may be running one already.
"""

import asyncio
import concurrent.futures
import select
import selectors
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def start(coroutine: Coroutine[Any, Any, Result]) -> concurrent.futures.Future[Result]:
    with _lock:
        if not _loops:
            _loops.append(asyncio.SelectorEventLoop(_PreciseSelector()))
            threading.Thread(target=_loops[0].run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(coroutine, _loops[0])


def wait_for(coroutine: Coroutine[Any, Any, Result]) -> Result:
    future = start(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


class _PreciseSelector(selectors.DefaultSelector):
    """Waits with select(), since epoll rounds up to whole milliseconds and would inflate an open loop's latencies."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout:
            with suppress(ValueError):  # the descriptor's number is too high for select()
                select.select([self], [], [], timeout)
                timeout = 0
        return super().select(timeout)
