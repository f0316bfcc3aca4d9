"""Continuous batching: texts share each decoding step, and join and leave between steps."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from .batch import Batch, DecoderSettings
from .interfaces import Array, Arrays, Models, Row
from .request import Request


@dataclass(frozen=True)
class Prompt:
    """The start of a text."""

    tokens: Sequence[int]
    encoder_inputs: Arrays | None = None
    beams: int = 1  # the rows that it may branch into


@dataclass(frozen=True)
class Step:
    """The next token of a text, or of each of its beams."""

    tokens: Sequence[int]
    parents: Sequence[int] | None = None  # for beams: the row of the last step that each continues


# A decode loop yields a prompt or a step, is sent the logits that follow, as [rows, vocabulary], and returns its
# row's answer. While it reads a long file it yields None now and then, to give the others their turn.
DecodeLoop = Generator[Prompt | Step | None, Array, Row]
UNREAD = Prompt(())
STEPS_BETWEEN_SWEEPS = 32


@dataclass(eq=False)
class Job:
    """One row of a request."""

    request: Request
    row: int
    loop: DecodeLoop
    prompt: Prompt = UNREAD  # the last that it asked for
    fed: list[int] = field(default_factory=list)  # the tokens since then, with the coming step's, for after a pause
    tokens: Sequence[int] = ()  # of the coming step

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.fed)


class Engine:
    def __init__(
        self, models: Models, settings: DecoderSettings, loop_for: Callable[[Row, Request], DecodeLoop]
    ) -> None:
        self._models = models
        self._settings = settings
        self._loop_for = loop_for
        # By request, in the order of their turns.
        self._waiting: collections.OrderedDict[Request, collections.deque[Job]] = collections.OrderedDict()
        self._steps = itertools.count(1)
        self._running: list[Job] = []  # the oldest first
        self._batches: list[Batch] = []  # one, unless the decoder takes no padding or no mask

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def add(self, request: Request) -> None:
        jobs = (Job(request, index, self._loop_for(row, request)) for index, row in enumerate(request.rows))
        self._waiting[request] = collections.deque(jobs)

    def step(self) -> None:
        """Starts the texts that there is room for, and gives every text its next token."""
        self._drop_unwanted()
        while not self._fits(self._running):
            self._pause(self._spare_job() or self._running[-1])
        self._start_waiting()
        for batch in [batch for batch in self._batches if batch.live]:
            self._advance(batch)
        self._batches = [batch for batch in self._batches if batch.live]

    def _drop_unwanted(self) -> None:
        """Asking is a round trip to the server. So running requests are asked in turn, and the others now and then."""
        step, running = next(self._steps), list(self._rows_running())
        asked = [running[step % len(running)]] if running else []
        for request in [*asked, *(self._waiting if step % STEPS_BETWEEN_SWEEPS == 0 else ())]:
            if not request.is_wanted():
                self._drop(request)

    def _start_waiting(self) -> None:
        """A free place goes to the request with the fewest rows running. Among those, they take turns."""
        skipped = set()  # in this step: they are still reading, or have just ended
        for _ in range(self._settings.batch):
            candidates = [request for request in self._waiting if request not in skipped]
            if not candidates:
                return
            rows = self._rows_running()
            request = min(candidates, key=lambda candidate: rows[candidate])
            job = self._waiting[request][0]
            if job.prompt is UNREAD and not self._read(job):
                skipped.add(request)
                continue
            if not self._make_room(job):
                return
            self._end_turn(job)
            if request.is_wanted():
                self._start(job)
            else:
                self._drop(request)

    def _read(self, job: Job) -> bool:
        """Lets a job read some of its row. Returns whether it has its prompt now."""
        if not job.request.is_wanted():
            self._drop(job.request)
            return False
        with self._failing([job]):
            job.prompt = cast("Prompt | None", next(job.loop)) or UNREAD
            if job.prompt is UNREAD:
                self._waiting.move_to_end(job.request)
        return job.prompt is not UNREAD

    def _end_turn(self, job: Job) -> None:
        others = self._waiting.pop(job.request)
        others.remove(job)
        if others:
            self._waiting[job.request] = others

    def _make_room(self, job: Job) -> bool:
        """Whether a job can start. For a request with no row running, one with several gives up a place."""
        while not self._fits([*self._running, job]):
            spare = self._spare_job()
            if spare is None or job.request in self._rows_running():
                return False
            self._pause(spare)
        return True

    def _spare_job(self) -> Job | None:
        """Returns the youngest row of the request with the most, unless that is its only one."""
        rows = self._rows_running()
        spare = [job for job in reversed(self._running) if rows[job.request] > 1 and job.prompt.beams == 1]
        return max(spare, key=lambda job: rows[job.request], default=None)

    def _rows_running(self) -> collections.Counter[Request]:
        return collections.Counter(job.request for job in self._running)

    def _fits(self, jobs: Sequence[Job]) -> bool:
        """Whether these jobs are within the decoder's batch and its budget of tokens. One alone always is."""
        if len(jobs) < 2:
            return True
        rows = sum(job.prompt.beams for job in jobs)
        has_beams = rows > len(jobs)
        # Beams cannot be paused, so they get their whole room at once.
        longest = self._settings.context if has_beams else max(job.length for job in jobs)
        return rows <= self._settings.batch and rows * longest <= self._settings.budget

    def _pause(self, job: Job) -> None:
        """Drops a text's cache. It goes on when there is room, with all its tokens so far as its prompt."""
        self._remove(job)
        job.prompt = dataclasses.replace(job.prompt, tokens=[*job.prompt.tokens, *job.fed])
        job.fed = []
        self._wait(job)
        self._waiting.move_to_end(job.request, last=False)

    def _wait(self, job: Job) -> None:
        """Queues a job that has begun ahead of its request's other rows."""
        self._waiting.setdefault(job.request, collections.deque()).appendleft(job)

    def _start(self, job: Job) -> None:
        with self._failing([job]):
            new = Batch(self._models, self._settings, job, job.prompt.encoder_inputs)
            self._running.append(job)
            self._batches.append(new)
            self._resume(job, new, new.read(job.prompt.tokens))
            hosts = [batch for batch in self._batches[:-1] if batch.live and new.live and batch.can_take(new)]
            if hosts:
                hosts[0].gather(new)
                self._batches.remove(new)

    def _advance(self, batch: Batch) -> None:
        jobs = list(dict.fromkeys(row.job for row in batch.live))
        with self._failing(jobs):
            batch.tidy()
            places = {job: [place for place, row in enumerate(batch.rows) if row.job is job] for job in jobs}
            tokens = np.zeros([len(batch.rows), 1], np.int64)
            for job in jobs:
                tokens[places[job], 0] = job.tokens
            logits = batch.step(tokens)
            for job in jobs:
                if not job.request.has_ended:  # another of its rows may have just failed
                    with self._failing([job]):
                        self._resume(job, batch, logits[places[job][0] : places[job][-1] + 1])

    def _resume(self, job: Job, batch: Batch, logits: Array) -> None:
        """Gives a job its logits, and notes what it asks for next."""
        try:
            wanted = job.loop.send(logits)
        except StopIteration as end:
            self._remove(job)
            job.request.finish_row(job.row, end.value)
            return
        if not isinstance(wanted, Step):
            self._remove(job)
            job.prompt, job.fed = wanted or UNREAD, []
            self._wait(job)
            return
        job.tokens = wanted.tokens
        job.fed.append(wanted.tokens[0])
        if wanted.parents is not None:
            batch.branch(job, wanted.parents)

    def _drop(self, request: Request) -> None:
        self._waiting.pop(request, None)
        for job in [job for job in self._running if job.request is request]:
            self._remove(job)

    def _remove(self, job: Job) -> None:
        if job in self._running:
            self._running.remove(job)
        for batch in self._batches:
            for row in batch.rows:
                if row.job is job:
                    row.job = None

    @contextmanager
    def _failing(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Hands an error to the clients of these jobs, so that the loop goes on for all others."""
        try:
            yield
        except Exception as error:
            for job in jobs:
                job.request.fail(error, job.row)
                self._drop(job.request)
