"""The task `transcribe` in the server, for an encoder-decoder other than Whisper."""

from dataclasses import dataclass
from pathlib import Path

from .decoding import Decoding
from .engine import DecodeLoop, Prompt
from .folder import load_settings
from .interfaces import Row
from .read_audio import Reader
from .request import Request, Usage
from .search import Search


@dataclass(frozen=True)
class EncoderSettings:
    features: dict[str, str]  # what each of its inputs gets
    dtypes: dict[str, str]


class SpeechToText(Decoding):
    def load(self, folder: Path) -> None:
        self.reader = Reader(folder)
        self._encoder = load_settings(folder, EncoderSettings)

    def loop_for(self, row: Row, request: Request) -> DecodeLoop:
        heard = Usage()
        (features,) = self.reader.read(row, heard)
        request.usage.audio_seconds += heard.audio_seconds
        dtypes = self._encoder.dtypes
        inputs = {name: features[own][None].astype(dtypes[name]) for name, own in self._encoder.features.items()}
        prompt = Prompt(self.start_tokens, inputs, self.generation.num_beams)
        max_new = self.generation.new_tokens_after(len(prompt.tokens), self.decoder.context)
        search = Search(self.generation, prompt.tokens, max_new, request.usage, self.watch)
        text = yield from search.run((yield prompt))
        return {"text": self.decode(text.tokens).strip(), "duration": heard.audio_seconds}
