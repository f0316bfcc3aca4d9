"""The base of the decoding tasks, each of which turns a request's rows into decode loops for the engine."""

from pathlib import Path

from .batch import DecoderSettings
from .engine import DecodeLoop
from .folder import load_settings, load_tokenizer
from .generation import Generation
from .interfaces import Row
from .request import Request
from .search import Watch


class Decoding:
    def __init__(self, folder: Path, watch: Watch | None = None) -> None:
        self.decoder = load_settings(folder, DecoderSettings)
        self.generation = load_settings(folder, Generation)
        self.tokenizer = load_tokenizer(folder)
        self.watch = watch
        self.load(folder)

    def load(self, folder: Path) -> None:
        """Loads the task's own settings."""

    def loop_for(self, row: Row, request: Request) -> DecodeLoop:
        """A generator, so that a row is read only when its turn comes."""
        raise NotImplementedError

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    @property
    def start_tokens(self) -> list[int]:
        """What an encoder-decoder's text begins with."""
        return self.generation.decoder_start_token_id or self.generation.bos_token_id
