"""The base of the decoding tasks, each of which turns a request's rows into decode loops for the engine."""

from collections.abc import Callable, Generator
from pathlib import Path

from .batch import DecoderSettings
from .engine import DecodeLoop, Prompt, Step
from .folder import load_settings, load_tokenizer
from .generation import Generation
from .interfaces import Array, Arrays, BadRequest, Reply, Row
from .rows import as_tensors, rows_of
from .search import Watch

RowLoop = Generator[Prompt | Step, Array, Row]  # a decode loop that returns its row's answer
SendPiece = Callable[[Row], None]


class Decoding:
    def __init__(self, folder: Path, watch: Watch | None = None) -> None:
        self.decoder = load_settings(folder, DecoderSettings)
        self.generation = load_settings(folder, Generation)
        self.tokenizer = load_tokenizer(folder)
        self.watch = watch
        self.load(folder)

    def load(self, folder: Path) -> None:
        """Loads the task's own settings."""

    def loop_for(self, row: Row, request: Arrays, send_piece: SendPiece) -> RowLoop:
        """Reads a row, and returns its loop. It is no generator itself, so that a bad row fails at once."""
        raise NotImplementedError

    def loops(self, request: Arrays, reply: Reply) -> list[DecodeLoop]:
        """Returns a loop for each row. The last to end sends the answer. Raises BadRequest before any has run."""
        rows = rows_of(request)
        if not rows:
            raise BadRequest("the request has no inputs")
        answers: dict[int, Row] = {}

        def send_piece(piece: Row) -> None:
            reply.send(as_tensors([piece], request), final=False)

        def collected(index: int, loop: RowLoop) -> DecodeLoop:
            answers[index] = yield from loop
            if len(answers) == len(rows):
                reply.send(as_tensors([answers[number] for number in range(len(rows))], request), final=True)

        return [collected(index, self.loop_for(row, request, send_piece)) for index, row in enumerate(rows)]

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    @property
    def start_tokens(self) -> list[int]:
        """What an encoder-decoder's text begins with."""
        return self.generation.decoder_start_token_id or self.generation.bos_token_id
