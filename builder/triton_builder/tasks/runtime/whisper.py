"""The task `transcribe` in the server, for Whisper. It decodes window by window, as transformers does."""

import dataclasses
import json
import math
import zlib
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .activations import softmax
from .audio import decode_audio, log_mel
from .decoding import Decoding, RowLoop, SendPiece
from .engine import Prompt, Step
from .folder import load_feature_extractor, load_settings
from .interfaces import Array, Arrays, BadRequest, Row
from .rows import text_in
from .search import Hypothesis, Search
from .whisper_tokens import FRAMES_PER_TIMESTAMP, WhisperTokens

HOT = 0.5  # a text that needed this temperature is no context for the next window


@dataclass(frozen=True)
class WhisperSettings:
    """Whisper's own part of the generation config, by transformers' names."""

    max_target_positions: int
    vocab_size: int
    language: str = ""
    task: str = ""
    return_timestamps: bool = False
    condition_on_prev_tokens: bool = False
    temperature: list[float] = field(default_factory=lambda: [0.0])  # tried in turn, until a text is good enough
    compression_ratio_threshold: float | None = None
    logprob_threshold: float | None = None
    no_speech_threshold: float | None = None


@dataclass
class _Recording:
    """One row's audio, what is asked of it, and its transcript so far."""

    features: Array
    seconds: float
    opening: list[int | None]  # the tokens after the start token
    prompt: list[int]
    is_timed: bool
    wants_segments: bool
    max_length: int
    is_conditioned: bool  # whether the next window gets the text so far
    context: list[int]  # that text
    tokens: list[int] = field(default_factory=list)


class Whisper(Decoding):
    def load(self, folder: Path) -> None:
        self.settings = load_settings(folder, WhisperSettings)
        self.tokens = load_settings(folder, WhisperTokens)
        self._extractor = load_feature_extractor(folder)
        self._filters = self._extractor.mel_filters.astype(np.float32)
        self._window: int = self._extractor.nb_max_frames
        self._max_context = self.settings.max_target_positions // 2 - 1
        # The first call changes the tokenizer's settings, so it is made before the engine's thread starts.
        self.tokenizer("")

    def loop_for(self, row: Row, request: Arrays, send_piece: SendPiece) -> RowLoop:
        settings = self.settings
        if len(np.unique(request.get("timestamps", False))) > 1:
            raise BadRequest("timestamps must be the same for all rows of a request")
        samples = decode_audio(row, self._extractor.sampling_rate)
        features = self.features(samples)
        wants_segments = row.get("timestamps", False)
        is_timed = wants_segments or settings.return_timestamps or features.shape[1] > self._window
        language = text_in(row, "language").strip() or settings.language
        opening = self.tokens.opening(language, text_in(row, "task") or settings.task, timed=is_timed)
        prompt = self._prompt_tokens(text_in(row, "prompt"))
        recording = _Recording(
            features=features,
            seconds=len(samples) / self._extractor.sampling_rate,
            opening=opening,
            prompt=prompt,
            is_timed=is_timed,
            wants_segments=wants_segments,
            max_length=self.generation.max_length,
            is_conditioned=settings.condition_on_prev_tokens,
            context=list(prompt),
        )
        return self._loop(recording)

    def features(self, samples: Array) -> Array:
        padded = np.pad(samples, (0, max(self._extractor.n_samples - len(samples), 0)))
        return log_mel(padded, self._filters, self._extractor.hop_length)

    def _prompt_tokens(self, text: str) -> list[int]:
        if not text.strip():
            return []
        try:
            tokens: list[int] = self.tokenizer.get_prompt_ids(text).tolist()[1:]
        except ValueError as error:
            raise BadRequest(f"prompt: {error}") from None
        if len(tokens) > (limit := min(self._max_context, self.decoder.context // 2 - 1)):
            raise BadRequest(f"prompt has {len(tokens)} tokens, and this model takes at most {limit}")
        return tokens

    def _loop(self, recording: _Recording) -> RowLoop:
        frame = 0
        while frame < recording.features.shape[1]:
            window = recording.features[None, :, frame : frame + self._window]
            padded = np.pad(window, [(0, 0), (0, 0), (0, self._window - window.shape[2])])
            new = yield from self._window_tokens(recording, {"input_features": padded})
            phrases, frames = self.tokens.whole_phrases(new)
            for phrase in phrases:
                recording.tokens += phrase
                recording.context += self.tokens.as_context(phrase)
            frame += frames or self._window
        return self._answer(recording)

    def _window_tokens(self, recording: _Recording, audio: Arrays) -> Generator[Prompt | Step, Array, list[int]]:
        """Returns a window's tokens without the end token, and none if it holds no speech."""
        before = self._tokens_before(recording)
        length = len(before) + 1 + len(recording.opening)
        if recording.max_length:  # transformers adds each window's prompt to it
            recording.max_length += min(length, self._max_context)
        for temperature in self.settings.temperature:
            generation = dataclasses.replace(
                self.generation,
                max_length=recording.max_length,
                do_sample=temperature > 0,
                temperature=temperature or 1.0,
                num_beams=1 if temperature > 0 else self.generation.num_beams,
            )
            logits, no_speech = yield from self._read_prompt(recording, before, audio, generation.num_beams)
            search = Search(
                generation,
                [*before, self.tokens.start, *filter(None, recording.opening)],
                generation.new_tokens_after(length, self.decoder.context),
                self.watch,
                restrict=self.tokens.keep_timestamps_in_order if recording.is_timed else None,
                scored=self.settings.logprob_threshold is not None,
            )
            if generation.do_sample and self.watch:
                self.watch(np.zeros(2))  # report a tie, so that the check stops comparing where sampling starts
            text = yield from search.run(logits)
            recording.is_conditioned = self.settings.condition_on_prev_tokens and temperature < HOT
            threshold = self.settings.no_speech_threshold
            if threshold is not None and no_speech > threshold and self._is_unlikely(text):
                return []
            if not (self._is_unlikely(text) or self._is_repetitive(text)):
                break
        return text.tokens[:-1] if search.has_ended(text.tokens) else text.tokens

    def _tokens_before(self, recording: _Recording) -> list[int]:
        """Returns what goes before the start token: the text so far, or the request's prompt."""
        text = recording.prompt
        if recording.is_conditioned and recording.context:
            text = recording.context[-self._max_context :]
        return [*filter(None, [self.tokens.previous]), *text] if text else []

    def _read_prompt(
        self, recording: _Recording, before: list[int], audio: Arrays, beams: int
    ) -> Generator[Prompt | Step, Array, tuple[Array, float]]:
        """Returns the logits after the prompt, and the probability that there is no speech.

        That and the language show in the logits after the start token, so it stops there if either is needed.
        """
        start, after_start = [*before, self.tokens.start], None
        if None in recording.opening:
            # The language is detected without the earlier text, so these logits serve again only if there is none.
            logits = yield Prompt([self.tokens.start], audio, beams)
            language = self._detected(logits[0])
            recording.opening = [token or language for token in recording.opening]
            after_start = None if before else logits
        opening = list(filter(None, recording.opening))
        if after_start is None and self.settings.no_speech_threshold is None:
            logits = yield Prompt([*start, *opening], audio, beams)
            return logits, 0.0
        if after_start is None:
            after_start = yield Prompt(start, audio, beams)
        logits = after_start
        for token in opening:
            logits = yield Step([token])
        return logits, float(softmax(after_start[0])[self.tokens.no_speech])

    def _detected(self, logits: Array) -> int:
        tokens = sorted(self.tokens.languages.values())
        if self.watch:
            self.watch(logits[tokens])
        return tokens[logits[tokens].argmax()]

    def _is_unlikely(self, text: Hypothesis) -> bool:
        threshold = self.settings.logprob_threshold
        return threshold is not None and text.log_probability / len(text.tokens) < threshold

    def _is_repetitive(self, text: Hypothesis) -> bool:
        threshold = self.settings.compression_ratio_threshold
        return threshold is not None and compression_ratio(text.tokens, self.settings.vocab_size) > threshold

    def _answer(self, recording: _Recording) -> Row:
        seconds_per_timestamp = FRAMES_PER_TIMESTAMP * self._extractor.chunk_length / self._window
        # This is the pipeline's own last step, which has no public name.
        text, more = self.tokenizer._decode_asr(
            [{"tokens": np.array([recording.tokens], np.int64)}],
            return_timestamps=recording.wants_segments,
            return_language=False,
            time_precision=seconds_per_timestamp,
        )
        spoken = [code for code, token in self.tokens.languages.items() if token in recording.opening]
        answer = {"text": text.strip(), "language": spoken[0] if spoken else "en", "duration": recording.seconds}
        if recording.wants_segments:
            answer["segments"] = json.dumps(more["chunks"], ensure_ascii=False)
        return answer


def compression_ratio(tokens: list[int], vocab_size: int) -> float:
    size = int(math.log2(vocab_size) / 8) + 1
    content = b"".join(token.to_bytes(size, "little") for token in tokens)
    return len(content) / len(zlib.compress(content))
