"""The task `transcribe`, for Whisper: an audio file in, its text out."""

import functools
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np

from .audio import log_mel, read_audio
from .engine import Prompt, Script
from .interfaces import FILTERS, Array, Arrays, BadRequest, Reply
from .sampling import Chooser, Watch
from .task import Answer, Task
from .utf8 import as_text

FRAMES_PER_TIMESTAMP = 2


class Transcribe(Task):
    def __init__(self, folder: Path, watch: Watch | None = None) -> None:
        super().__init__(folder, watch)
        self._filters, self._speech = np.load(folder / FILTERS), self.settings["speech"]
        self._first_timestamp = self._speech["no_timestamps"] + 1
        self._end = min(self.settings["generation"]["eos_token_id"])  # the tokens below it are text

    def scripts(self, inputs: Arrays, reply: Reply) -> list[Script]:
        files, answer = inputs["audio"][:, 0], Answer(len(inputs["audio"]), reply)
        names = inputs["language"][:, 0] if "language" in inputs else [b""] * len(files)
        languages = [self._language(as_text("language", name)) for name in names]
        return [self._script(self.features(file), languages[row], answer, row) for row, file in enumerate(files)]

    def features(self, file: bytes) -> Array:
        samples, hop = read_audio(file, self._speech["rate"]), self._speech["hop"]
        return log_mel(np.pad(samples, (0, max(self._speech["window"] * hop - len(samples), 0))), self._filters, hop)

    def _language(self, name: str) -> list[int] | None:
        """Returns the tokens that say the language, or None if it is to be detected."""
        known = self._speech["languages"]
        if not (name := name.strip().lower() or self._speech["language"]):
            return None
        if name not in known:
            codes = " ".join(sorted(code for code in known if len(code) <= 3))
            raise BadRequest(f"language {name!r:.40} is not among this model's: {codes}")
        return list(known[name])

    def _script(self, features: Array, language: list[int] | None, answer: Answer, row: int) -> Script:
        """Longer audio is decoded window by window. Timestamps tell where the last whole phrase of each has ended."""
        speech, generation, size = self._speech, self.settings["generation"], self._speech["window"]
        timed, start, tokens = speech["always_timed"] or features.shape[1] > size, 0, []
        mode = speech["task"] + ([] if timed else [speech["no_timestamps"]])
        while start < features.shape[1]:
            window = features[None, :, start : start + size]
            encoder_inputs = {"input_features": np.pad(window, [(0, 0), (0, 0), (0, size - window.shape[2])])}
            first = generation["decoder_start_token_id"]
            if language is None:
                language = self._detected((yield Prompt(first, encoder_inputs)))
                for token in language + mode:
                    logits = yield token
            else:
                logits = yield Prompt(first + language + mode, encoder_inputs)
            new = yield from self._window(first + language + mode, logits, timed=timed)
            kept, frames = self._whole_phrases(new)
            tokens += [token for token in kept if token < self._end]
            start += frames or size
        answer.put(row, {"text": self._vocabulary.decode(tokens).strip()})

    def _detected(self, logits: Array) -> list[int]:
        tokens = sorted({token for (token,) in self._speech["languages"].values()})
        if self._watch:
            self._watch(logits[tokens])
        return [tokens[logits[tokens].argmax()]]

    def _window(self, prompt: list[int], logits: Array, *, timed: bool) -> Generator[int, Array, list[int]]:
        generation, room = self.settings["generation"], self.settings["decoding"]["context"] - len(prompt)
        chooser = Chooser(generation, prompt, min(generation["max_new_tokens"] or room, room), self._watch)
        restrict = functools.partial(self._keep_timestamps_in_order, chooser.new) if timed else None
        while True:
            token = chooser.choose(logits, restrict)
            if chooser.is_done:
                return chooser.new[:-1] if chooser.has_ended else chooser.new
            logits = yield token

    def _keep_timestamps_in_order(self, new: Sequence[int], scores: Array) -> None:
        """A timestamp opens each phrase and another closes it, and time never runs backwards."""
        first = self._first_timestamp
        scores[first - 1] = -np.inf
        if not new:
            scores[:first] = -np.inf
            if (latest := self._speech["latest_start"]) is not None:
                scores[first + latest + 1 :] = -np.inf
        elif new[-1] < first:
            scores[first : max(new) + 1] = -np.inf
        elif len(new) > 1 and new[-2] < first:  # a phrase has just closed
            scores[: self._end] = scores[first : new[-1]] = -np.inf
        else:
            scores[first:] = -np.inf
        if np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf

    def _whole_phrases(self, new: list[int]) -> tuple[list[int], int | None]:
        """Returns the tokens to keep, and the frames that they cover if that is not the whole window."""
        is_time = [token >= self._first_timestamp for token in new]
        closings = [index for index in range(len(new) - 1) if is_time[index] and is_time[index + 1]]
        if not closings or is_time[-2:] == [False, True]:
            return new, None
        return new[: closings[-1]], (new[closings[-1]] - self._first_timestamp) * FRAMES_PER_TIMESTAMP
