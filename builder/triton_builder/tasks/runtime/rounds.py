"""Runs a single-pass task in rounds. A request runs up to a batch in each, so a long one holds up no other."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .interfaces import Arrays, Row, Unavailable
from .request import Request
from .single_pass import Pass, SinglePass, length_of

ROUND_BYTES = 2**26  # of features; the requests that do not get in go first in the next round


@dataclass
class _Windows:
    """The passes of one row, by window."""

    passes: dict[int, Pass] = field(default_factory=dict)
    count: int | None = None  # known once the last has been read


@dataclass(eq=False)
class _Piece:
    """One row of the model's batch: a row of a request, or a window of its audio."""

    request: Request
    row: int
    features: Arrays
    window: int  # its place in the row
    windows: _Windows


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
        self._waiting = collections.deque(entry for entry in self._waiting if not entry[0].has_ended)

    def _take_turns(self) -> list[_Piece]:
        """Reads up to one batch of each request, by its rows and by its budget of tokens."""
        taken: list[_Piece] = []
        room = ROUND_BYTES
        for _ in range(len(self._waiting)):
            request, pieces = self._waiting[0]
            self._waiting.rotate(-1)
            if not request.is_wanted():
                continue
            positions = 0
            for piece in itertools.islice(pieces, self._task.max_rows):
                taken.append(piece)
                room -= sum(array.nbytes for array in piece.features.values())
                if room <= 0:
                    return taken
                positions += length_of(piece.features)
                if positions >= (self._task.model.budget or math.inf):
                    break
        return taken

    def _pieces_of(self, request: Request) -> Iterator[_Piece]:
        """Reads the rows as they are needed. They go by size, so that those of a turn need little padding."""
        for row in sorted(range(len(request.rows)), key=lambda index: _size(request.rows[index])):
            with request.failing(row):
                windows, window = _Windows(), 0
                read = self._task.reader.read(request.rows[row], request.usage)
                features = next(read)
                for following in read:  # one ahead, to know which is the last
                    yield _Piece(request, row, features, window, windows)
                    features, window = following, window + 1
                windows.count = window + 1
                yield _Piece(request, row, features, window, windows)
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
                self._finish(piece, done)

    def _finish(self, piece: _Piece, done: Pass) -> None:
        # NaN would pass for an answer: the first label, or nothing found.
        if any(np.isnan(output).any() for output in done.outputs):
            raise ArithmeticError(f"the answer of {self._task.model.name} holds NaN")
        passes = piece.windows.passes
        passes[piece.window] = self._task.reduced(done)
        if len(passes) == piece.windows.count and not piece.request.has_ended:
            in_order = [passes.pop(window) for window in sorted(passes)]  # the outputs may be large
            piece.request.finish_row(piece.row, self._task.finish(piece.request.rows[piece.row], in_order))


def _size(row: Row) -> int:
    return sum(len(value) for value in row.values() if isinstance(value, bytes))
