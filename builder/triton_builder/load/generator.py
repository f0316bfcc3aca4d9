"""Threads that send requests, in a closed loop or on a schedule, and note when each was due and answered."""

import collections
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from triton_builder.serving.client import Client, RequestFailed

SECONDS_BETWEEN_SPOT_CHECKS = 0.05
MOST_SPOT_CHECKS = 64


class Sample(NamedTuple):
    due: float
    sent: float
    answered: float
    payload: int
    error: str | None


@dataclass(frozen=True)
class Lane:
    """One thread's requests, one for each payload."""

    requests: Sequence[Any]
    keep: Callable[[int, Any], Any]  # makes an answer last beyond the next request


class Traffic:
    def __init__(self, client: Client, rate: float | None) -> None:
        self.samples: list[Sample] = []
        self.spot_checks: collections.deque[tuple[int, Any]] = collections.deque(maxlen=MOST_SPOT_CHECKS)
        self._client = client
        self._schedule = _poisson(rate) if rate else None
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._next_check = 0.0

    @contextmanager
    def flowing(self, lanes: Sequence[Lane]) -> Iterator[None]:
        threads = [threading.Thread(target=self._send, args=pair, daemon=True) for pair in enumerate(lanes)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopped.set()
        for thread in threads:  # not after Ctrl-C, which must not wait for a model that hangs
            thread.join()

    def _send(self, seed: int, lane: Lane) -> None:
        choose, clock = random.Random(seed).randrange, time.perf_counter
        with self._client.sender() as send:
            while not self._stopped.is_set():
                due, payload = clock(), choose(len(lane.requests))
                if self._schedule:
                    # A request that finds every thread busy is late, and that counts toward its latency.
                    with self._lock:
                        due = next(self._schedule)
                    if self._stopped.wait(max(due - clock(), 0)):
                        break
                sent = clock()
                try:
                    answer = send(lane.requests[payload])
                except RequestFailed as error:
                    self.samples.append(Sample(due, sent, clock(), payload, str(error)))
                    self._stopped.wait(0.001)  # a server that is gone fails at once, and must not be spun on
                    continue
                self.samples.append(Sample(due, sent, answered := clock(), payload, None))
                if answered > self._next_check:
                    self._next_check = answered + SECONDS_BETWEEN_SPOT_CHECKS
                    self.spot_checks.append((payload, lane.keep(payload, answer)))


def _poisson(rate: float) -> Iterator[float]:
    """Arrivals as from many independent clients, and the same ones on every run."""
    gap = random.Random(0).expovariate
    return itertools.accumulate((gap(rate) for _ in itertools.count()), initial=time.perf_counter() + 0.05)
