"""Continuous batching: texts share each decoding step, and join and leave between steps."""

import collections
import dataclasses
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from .batch import Batch, DecoderSettings
from .interfaces import Array, Arrays, Models, Reply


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


# A decode loop yields a prompt or a step, and is sent the logits that follow, as [rows, vocabulary].
# It sends its own answers.
DecodeLoop = Generator[Prompt | Step, Array, None]


@dataclass(eq=False)
class Job:
    loop: DecodeLoop
    reply: Reply
    prompt: Prompt  # the last that it asked for
    fed: list[int]  # the tokens since that prompt, with the coming step's, to resume from after a pause
    tokens: Sequence[int] = ()  # of the coming step

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.fed)


class Engine:
    def __init__(self, models: Models, settings: DecoderSettings) -> None:
        self._models = models
        self._settings = settings
        self._waiting: collections.deque[Job] = collections.deque()
        self._running: list[Job] = []  # the oldest first
        self._batches: list[Batch] = []  # one, unless the decoder takes no padding or no mask

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def add(self, loop: DecodeLoop, reply: Reply) -> None:
        job = Job(loop, reply, Prompt(()), [])
        with self._failing([job]):
            self._resume(job, None, None)

    def step(self) -> None:
        """Starts the texts that there is room for, and gives every text its next token."""
        for job in [job for job in self._running if not job.reply.is_wanted()]:
            self._remove(job)
        while not self._fits(self._running):
            self._pause(self._running[-1])
        for _ in range(len(self._waiting)):
            if not self._fits([*self._running, self._waiting[0]]):
                break
            if (job := self._waiting.popleft()).reply.is_wanted():
                self._start(job)
        for batch in [batch for batch in self._batches if batch.live]:
            self._advance(batch)
        self._batches = [batch for batch in self._batches if batch.live]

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
        self._waiting.appendleft(job)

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
                with self._failing([job]):
                    self._resume(job, batch, logits[places[job][0] : places[job][-1] + 1])

    def _resume(self, job: Job, batch: Batch | None, logits: Array | None) -> None:
        """Gives a job its logits, and notes what it asks for next."""
        try:
            wanted = next(job.loop) if logits is None else job.loop.send(logits)
        except StopIteration:
            self._remove(job)
            return
        if isinstance(wanted, Prompt):
            self._remove(job)
            job.prompt, job.fed = wanted, []
            self._waiting.append(job)
            return
        job.tokens = wanted.tokens
        job.fed.append(wanted.tokens[0])
        if batch and wanted.parents is not None:
            batch.branch(job, wanted.parents)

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
                job.reply.fail(error)
                self._remove(job)
