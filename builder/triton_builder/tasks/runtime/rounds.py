"""Runs a single-pass task in rounds. Every request gets a turn in each, so a short one never waits for a long one."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .interfaces import Arrays, Row, Unavailable
from .request import Request
from .single_pass import Pass, SinglePass

ROUND_BYTES = 2**26  # of features; the requests that do not get in go first in the next round


@dataclass(eq=False)
class _Piece:
    """One row of the model's batch: a row of a request, or a window of its audio."""

    request: Request
    row: int
    features: Arrays
    passes: list[Pass]  # of its row, in order; the row's pieces share this list
    is_last: bool = False
    result: Pass | None = None


class Rounds:
    def __init__(self, task: SinglePass) -> None:
        self._task = task
        self._waiting: collections.deque[tuple[Request, Iterator[_Piece]]] = collections.deque()

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def add(self, request: Request) -> None:
        self._waiting.append((request, self._pieces_of(request)))

    def step(self) -> None:
        pieces = self._take_turns()
        for indices in self._task.batches([piece.features for piece in pieces]):
            self._run([pieces[index] for index in indices])
        for piece in pieces:
            if piece.result and not piece.request.has_ended:
                self._finish(piece, piece.result)
        self._waiting = collections.deque(entry for entry in self._waiting if not entry[0].has_ended)

    def _take_turns(self) -> list[_Piece]:
        """Reads up to one batch of each request."""
        taken: list[_Piece] = []
        room = ROUND_BYTES
        for _ in range(len(self._waiting)):
            request, pieces = self._waiting[0]
            self._waiting.rotate(-1)
            if not request.is_wanted():
                continue
            for piece in itertools.islice(pieces, self._task.max_rows):
                taken.append(piece)
                room -= sum(array.nbytes for array in piece.features.values())
                if room <= 0:
                    return taken
        return taken

    def _pieces_of(self, request: Request) -> Iterator[_Piece]:
        """Reads the rows as they are needed. They go by size, so that those of a turn need little padding."""
        for row in sorted(range(len(request.rows)), key=lambda index: _size(request.rows[index])):
            passes: list[Pass] = []
            with request.failing(row):
                read = self._task.reader.read(request.rows[row], request.usage)
                features = next(read)
                for following in read:
                    yield _Piece(request, row, features, passes)
                    features = following
                yield _Piece(request, row, features, passes, is_last=True)
            if request.has_ended:
                return

    def _run(self, batch: Sequence[_Piece]) -> None:
        batch = [piece for piece in batch if not piece.request.has_ended]
        if not batch:
            return
        try:
            passes = self._task.run([piece.features for piece in batch])
        except Exception as error:
            # The model may refuse one row, which must not fail the others.
            may_be_one_row = len(batch) > 1 and not isinstance(error, Unavailable)
            for piece in batch:
                if may_be_one_row:
                    self._run([piece])
                else:
                    piece.request.fail(error, piece.row)
            return
        for piece, done in zip(batch, passes, strict=True):
            with piece.request.failing(piece.row):
                # NaN would pass for an answer: the first label, or nothing found.
                if any(np.isnan(output).any() for output in done.outputs):
                    raise ArithmeticError(f"the answer of {self._task.model.name} holds NaN")
                piece.result = self._task.reduced(done)

    def _finish(self, piece: _Piece, result: Pass) -> None:
        piece.passes.append(result)
        if piece.is_last:
            with piece.request.failing(piece.row):
                answer = self._task.finish(piece.request.rows[piece.row], piece.passes)
                piece.request.finish_row(piece.row, answer)


def _size(row: Row) -> int:
    return sum(len(value) for value in row.values() if isinstance(value, bytes))
