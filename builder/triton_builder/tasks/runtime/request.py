"""A client's request while it is under way: its rows, their answers so far, and what it has used."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from .interfaces import Arrays, BadRequest, Reply, Row
from .rows import as_tensors, rows_of


@dataclass
class Usage:
    """What the server's metrics count."""

    input_tokens: int = 0
    output_tokens: int = 0
    audio_seconds: float = 0
    first_token_at: float | None = None  # by time.monotonic

    def add_output_token(self) -> None:
        self.output_tokens += 1
        if self.first_token_at is None:
            self.first_token_at = time.monotonic()


class Request:
    def __init__(self, inputs: Arrays, reply: Reply, usage: Usage) -> None:
        """Raises BadRequest if the inputs do not make rows."""
        self.inputs = inputs
        self.rows = rows_of(inputs)
        self.usage = usage
        self.has_ended = False
        self._reply = reply
        self._answers: dict[int, Row] = {}

    def is_wanted(self) -> bool:
        """False once it has ended. It asks the server whether the client has left."""
        self.has_ended = self.has_ended or not self._reply.is_wanted()
        return not self.has_ended

    def send_piece(self, piece: Row) -> None:
        self._reply.send(as_tensors([piece], self.inputs), final=False)

    def finish_row(self, index: int, answer: Row) -> None:
        """Rows finish in any order. The last one sends the response."""
        self._answers[index] = answer
        if len(self._answers) < len(self.rows):
            return
        with self.failing():
            answers = [self._answers[number] for number in range(len(self.rows))]
            self._reply.send(as_tensors(answers, self.inputs), final=True)
        self.has_ended = True

    def fail(self, error: Exception, row: int | None = None) -> None:
        if isinstance(error, BadRequest) and row is not None and len(self.rows) > 1:
            error = type(error)(f"row {row + 1} of {len(self.rows)}: {error}")
        if not self.has_ended:
            self._reply.fail(error)
        self.has_ended = True

    @contextmanager
    def failing(self, row: int | None = None) -> Iterator[None]:
        """Hands an error to this client, so that the task goes on for all others."""
        try:
            yield
        except Exception as error:
            self.fail(error, row)


class Reader(Protocol):
    def read(self, row: Row, usage: Usage) -> Iterator[Arrays]:
        """Yields a row's features, by transformers' names and without a batch axis. The main one comes first.

        There is one piece, except for audio that is longer than the model's window.
        """


class Scheduler(Protocol):
    """Shares a task's model among the requests that are under way."""

    @property
    def is_idle(self) -> bool: ...

    def add(self, request: Request) -> None: ...

    def step(self) -> None:
        """Does a little of the work. Further requests may be added between steps."""
