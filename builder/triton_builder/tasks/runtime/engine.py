"""Continuous batching: texts share each decoding step, and join and leave between steps."""

import collections
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from .batch import Batch, Row
from .interfaces import Array, Arrays, Models, Reply, Settings


@dataclass(frozen=True)
class Prompt:
    """The start of a text."""

    tokens: Sequence[int]
    encoder_inputs: Arrays | None = None


# A script yields a prompt or one more token of its text, and is sent the logits that follow. It sends its own answers.
Script = Generator[Prompt | int, Array, None]


@dataclass
class Job:
    script: Script
    reply: Reply
    asks_for: Prompt | int = 0


class Engine:
    def __init__(self, models: Models, settings: Settings) -> None:
        self._models, self._settings = models, settings
        self._waiting: collections.deque[Job] = collections.deque()
        self._batches: list[Batch] = []  # one, unless the decoder takes no padding

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._batches)

    def add(self, script: Script, reply: Reply) -> None:
        self._resume(Row(Job(script, reply)), None)

    def step(self) -> None:
        """Starts the texts that there is room for, and gives every text its next token."""
        for row in [row for batch in self._batches for row in batch.live if not row.job.reply.is_wanted()]:
            row.job = None
        for _ in range(min(len(self._waiting), self._room)):
            if (job := self._waiting.popleft()).reply.is_wanted():
                self._start(job)
        for batch in [batch for batch in self._batches if batch.live]:
            with _failing(batch.live):
                batch.tidy()
                logits = batch.step(np.array([[row.job.asks_for if row.job else 0] for row in batch.rows], np.int64))
                for row, own in zip(batch.rows, logits, strict=True):
                    if row.job:
                        self._resume(row, own)
        self._batches = [batch for batch in self._batches if batch.live]

    @property
    def _room(self) -> int:
        return int(self._settings["batch"] - sum(len(batch.live) for batch in self._batches))

    def _start(self, job: Job) -> None:
        prompt = job.asks_for
        assert isinstance(prompt, Prompt)
        with _failing([Row(job)]):
            new = Batch(self._models, self._settings, job, prompt.encoder_inputs)
            self._resume(new.rows[0], new.read(prompt.tokens))
            if new.live:
                if host := next((batch for batch in self._batches if batch.live and batch.can_take(new)), None):
                    host.gather(new)
                else:
                    self._batches.append(new)

    def _resume(self, row: Row, logits: Array | None) -> None:
        with _failing([row]):
            job = row.job
            try:
                job.asks_for = job.script.send(logits)
            except StopIteration:
                row.job = None
            if row.job and isinstance(job.asks_for, Prompt):
                row.job = None
                self._waiting.append(job)


@contextmanager
def _failing(rows: Sequence[Row]) -> Iterator[None]:
    """Hands an error to the clients of these rows, so that the loop goes on for all others."""
    try:
        yield
    except Exception as error:
        for row in [row for row in rows if row.job]:
            row.job.reply.fail(error)
            row.job = None
