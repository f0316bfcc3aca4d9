"""Sends requests in a closed loop or on a schedule, and notes when each was due and answered."""

import asyncio
import collections
import functools
import itertools
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from triton_builder.performance.measurement.streams import Stream
from triton_builder.serving.client import RequestFailed
from triton_builder.system import event_loop

SECONDS_BETWEEN_SPOT_CHECKS = 0.05
MOST_SPOT_CHECKS = 64


class Sample(NamedTuple):
    due: float
    sent: float
    answered: float
    payload: int
    error: str | None
    first_token: float | None = None  # when a stream's first text came
    between_tokens: float | None = None  # the mean, in seconds
    tokens: int = 0


@dataclass(frozen=True)
class Lane:
    """A slot for one request in flight. It holds an encoded request for each payload."""

    requests: Sequence[Any]
    keep: Callable[[int, Any], Any]  # returns an answer that the next request cannot overwrite
    is_sequence: bool = False  # its requests are sent in order, and the last ends the sequence


Send = Callable[[Any], Coroutine[Any, Any, Any]]
Turn = Callable[[float], Awaitable[None]]  # sends one request, which was due at that time


class Traffic:
    def __init__(self, send: Send, rate: float | None) -> None:
        self.samples: list[Sample] = []
        self.spot_checks: collections.deque[tuple[int, Any]] = collections.deque(maxlen=MOST_SPOT_CHECKS)
        self._send_request, self._rate = send, rate
        self._choose = random.Random(0).randrange
        self._stopped = asyncio.Event()
        self._next_check = 0.0
        self._steps: dict[int, int] = {}  # the next request of each sequence, by its lane's id
        self._busy = collections.defaultdict[int, asyncio.Lock](asyncio.Lock)

    @contextmanager
    def flowing(self, lanes: Sequence[Lane]) -> Iterator[None]:
        """Sends requests in the background. On exit, it waits for the requests in flight."""
        self._task = event_loop.start(self._flow(lanes))
        try:
            yield
            event_loop.wait_for(self._stop())
            self._task.result()
        finally:
            self._task.cancel()  # Ctrl-C must not wait for a model that hangs

    async def _stop(self) -> None:
        self._stopped.set()

    def require_flowing(self) -> None:
        if self._task.done():
            self._task.result()

    async def _flow(self, lanes: Sequence[Lane]) -> None:
        async with asyncio.TaskGroup() as tasks:
            turns = [functools.partial(self._take_turn, lane) for lane in lanes]
            if self._rate:
                pacing = tasks.create_task(self._open_loop(turns, _poisson(self._rate), tasks))
                await self._stopped.wait()
                pacing.cancel()
            else:
                for turn in turns:
                    tasks.create_task(self._closed_loop(turn))
                await self._stopped.wait()
            for lane in [lane for lane in lanes if lane.is_sequence]:
                tasks.create_task(self._end_sequence(lane))

    async def _closed_loop(self, turn: Turn) -> None:
        while not self._stopped.is_set():
            await turn(perf_counter())

    async def _end_sequence(self, lane: Lane) -> None:
        """Frees the sequence's place in the server, which others may be waiting for."""
        async with self._busy[id(lane)]:
            with suppress(RequestFailed):
                if self._steps.get(id(lane)):
                    await self._send_request(lane.requests[-1])

    async def _open_loop(self, turns: Sequence[Turn], schedule: Iterator[float], tasks: asyncio.TaskGroup) -> None:
        """Sends requests on a schedule. The wait for a free lane counts toward a request's latency."""
        idle = asyncio.LifoQueue[Turn]()
        for turn in turns:
            idle.put_nowait(turn)

        async def take(turn: Turn, due: float) -> None:
            await turn(due)
            idle.put_nowait(turn)

        for due in schedule:
            if (early := due - perf_counter()) > 0:
                await asyncio.sleep(early)
            tasks.create_task(take(await idle.get(), due))

    async def _take_turn(self, lane: Lane, due: float) -> None:
        if not lane.is_sequence:
            await self._send(lane, self._choose(len(lane.requests)), due)
            return
        async with self._busy[id(lane)]:
            step = self._steps.get(id(lane), 0)
            self._steps[id(lane)] = (step + 1) % len(lane.requests) if await self._send(lane, step, due) else 0

    async def _send(self, lane: Lane, payload: int, due: float) -> bool:
        sent = perf_counter()
        try:
            answer = await self._send_request(lane.requests[payload])
        except RequestFailed as error:
            self.samples.append(Sample(due, sent, perf_counter(), payload, str(error)))
            await asyncio.sleep(0.001)  # a server that is gone fails at once, and must not be spun on
            return False
        answered = perf_counter()
        sample = Sample(due, sent, answered, payload, None)
        self.samples.append(_with_tokens(sample, answer) if isinstance(answer, Stream) else sample)
        if answered > self._next_check:
            self._next_check = answered + SECONDS_BETWEEN_SPOT_CHECKS
            self.spot_checks.append((payload, lane.keep(payload, answer)))
        return True


def _with_tokens(sample: Sample, stream: Stream) -> Sample:
    later_tokens = stream.tokens - stream.first_tokens
    between = (sample.answered - stream.first_at) / later_tokens if later_tokens else None
    return sample._replace(first_token=stream.first_at, between_tokens=between, tokens=stream.tokens)


def _poisson(rate: float) -> Iterator[float]:
    """Returns Poisson arrival times, as from many independent clients. The gaps are the same on every run."""
    gap = random.Random(0).expovariate
    return itertools.accumulate((gap(rate) for _ in itertools.count()), initial=perf_counter() + 0.05)
