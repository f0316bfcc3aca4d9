"""The task `transcribe` in the server, for an encoder-decoder other than Whisper."""

from dataclasses import dataclass
from pathlib import Path

from .audio import decode_audio
from .decoding import Decoding, RowLoop, SendPiece
from .engine import Prompt
from .folder import load_settings
from .interfaces import Arrays, Row
from .read_audio import Reader
from .search import Search


@dataclass(frozen=True)
class EncoderSettings:
    features: dict[str, str]  # what each of its inputs gets
    dtypes: dict[str, str]


class SpeechToText(Decoding):
    def load(self, folder: Path) -> None:
        self.reader = Reader(folder)
        self._encoder = load_settings(folder, EncoderSettings)

    def loop_for(self, row: Row, request: Arrays, send_piece: SendPiece) -> RowLoop:
        samples = decode_audio(row, self.reader.rate)
        features, dtypes = self.reader.features(samples), self._encoder.dtypes
        inputs = {name: features[own][None].astype(dtypes[name]) for name, own in self._encoder.features.items()}
        return self._loop(Prompt(self.start_tokens, inputs, self.generation.num_beams), len(samples) / self.reader.rate)

    def _loop(self, prompt: Prompt, seconds: float) -> RowLoop:
        max_new = self.generation.new_tokens_after(len(prompt.tokens), self.decoder.context)
        text = yield from Search(self.generation, prompt.tokens, max_new, self.watch).run((yield prompt))
        return {"text": self.decode(text.tokens).strip(), "duration": seconds}
