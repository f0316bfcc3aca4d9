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
from .decoding import Decoding
from .engine import DecodeLoop, Prompt, Step
from .folder import load_feature_extractor, load_settings
from .interfaces import Array, Arrays, BadRequest, Row
from .long_texts import shortened
from .request import Request, Usage
from .rows import file_in, text_in
from .search import Hypothesis, Search
from .whisper_features import Spectrogram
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
class _Transcript:
    """One row's audio, what is asked of it, and its transcript so far."""

    audio: Spectrogram
    usage: Usage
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
        self._window: int = self._extractor.nb_max_frames
        self._max_context = self.settings.max_target_positions // 2 - 1

    def loop_for(self, row: Row, request: Request) -> DecodeLoop:
        settings = self.settings
        if len(np.unique(request.inputs.get("timestamps", False))) > 1:
            raise BadRequest("timestamps must be the same for all rows of a request")
        audio = Spectrogram(file_in(row, "audio"), self._extractor)
        yield from audio.measure()
        request.usage.audio_seconds += audio.seconds
        wants_segments = row.get("timestamps", False)
        is_timed = wants_segments or settings.return_timestamps or audio.frames > self._window
        language = text_in(row, "language").strip() or settings.language
        opening = self.tokens.opening(language, text_in(row, "task") or settings.task, timed=is_timed)
        prompt = self._prompt_tokens(text_in(row, "prompt"))
        transcript = _Transcript(
            audio=audio,
            usage=request.usage,
            opening=opening,
            prompt=prompt,
            is_timed=is_timed,
            wants_segments=wants_segments,
            max_length=self.generation.max_length,
            is_conditioned=settings.condition_on_prev_tokens,
            context=list(prompt),
        )
        return (yield from self._transcribed(transcript))

    def _prompt_tokens(self, text: str) -> list[int]:
        if not text.strip():
            return []
        limit = min(self._max_context, self.decoder.context // 2 - 1)
        (text,) = shortened([text], self.tokenizer, limit)
        try:
            tokens: list[int] = self.tokenizer.get_prompt_ids(text).tolist()[1:]
        except ValueError as error:
            raise BadRequest(f"prompt: {error}") from None
        if len(tokens) > limit:
            raise BadRequest(f"prompt is too long: this model takes at most {limit} tokens")
        return tokens

    def _transcribed(self, transcript: _Transcript) -> DecodeLoop:
        frame = 0
        while frame < transcript.audio.frames:
            new = yield from self._window_tokens(transcript, {"input_features": transcript.audio.window(frame)[None]})
            phrases, frames = self.tokens.whole_phrases(new)
            for phrase in phrases:
                transcript.tokens += phrase
                transcript.context += self.tokens.as_context(phrase)
            frame += frames or self._window
        return self._answer(transcript)

    def _window_tokens(self, transcript: _Transcript, audio: Arrays) -> Generator[Prompt | Step, Array, list[int]]:
        """Returns a window's tokens without the end token, and none if it holds no speech."""
        before = self._tokens_before(transcript)
        length = len(before) + 1 + len(transcript.opening)
        if transcript.max_length:  # transformers adds each window's prompt to it
            transcript.max_length += min(length, self._max_context)
        for temperature in self.settings.temperature:
            generation = dataclasses.replace(
                self.generation,
                max_length=transcript.max_length,
                do_sample=temperature > 0,
                temperature=temperature or 1.0,
                num_beams=1 if temperature > 0 else self.generation.num_beams,
            )
            logits, no_speech = yield from self._read_prompt(transcript, before, audio, generation.num_beams)
            search = Search(
                generation,
                [*before, self.tokens.start, *filter(None, transcript.opening)],
                generation.new_tokens_after(length, self.decoder.context),
                transcript.usage,
                self.watch,
                restrict=self.tokens.keep_timestamps_in_order if transcript.is_timed else None,
                scored=self.settings.logprob_threshold is not None,
            )
            if generation.do_sample and self.watch:
                self.watch(np.zeros(2))  # report a tie, so that the check stops comparing where sampling starts
            text = yield from search.run(logits)
            transcript.is_conditioned = self.settings.condition_on_prev_tokens and temperature < HOT
            threshold = self.settings.no_speech_threshold
            if threshold is not None and no_speech > threshold and self._is_unlikely(text):
                return []
            if not (self._is_unlikely(text) or self._is_repetitive(text)):
                break
        return text.tokens[:-1] if search.has_ended(text.tokens) else text.tokens

    def _tokens_before(self, transcript: _Transcript) -> list[int]:
        """Returns what goes before the start token: the text so far, or the request's prompt."""
        text = transcript.prompt
        if transcript.is_conditioned and transcript.context:
            text = transcript.context[-self._max_context :]
        return [*filter(None, [self.tokens.previous]), *text] if text else []

    def _read_prompt(
        self, transcript: _Transcript, before: list[int], audio: Arrays, beams: int
    ) -> Generator[Prompt | Step, Array, tuple[Array, float]]:
        """Returns the logits after the prompt, and the probability that there is no speech.

        That and the language show in the logits after the start token, so it stops there if either is needed.
        """
        start, after_start = [*before, self.tokens.start], None
        if None in transcript.opening:
            # The language is detected without the earlier text, so these logits serve again only if there is none.
            logits = yield Prompt([self.tokens.start], audio, beams)
            language = self._detected(logits[0])
            transcript.opening = [token or language for token in transcript.opening]
            after_start = None if before else logits
        opening = list(filter(None, transcript.opening))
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

    def _answer(self, transcript: _Transcript) -> Row:
        seconds_per_timestamp = FRAMES_PER_TIMESTAMP * self._extractor.chunk_length / self._window
        # This is the pipeline's own last step, which has no public name.
        text, more = self.tokenizer._decode_asr(
            [{"tokens": np.array([transcript.tokens], np.int64)}],
            return_timestamps=transcript.wants_segments,
            return_language=False,
            time_precision=seconds_per_timestamp,
        )
        spoken = [code for code, token in self.tokens.languages.items() if token in transcript.opening]
        answer = {"text": text.strip(), "language": spoken[0] if spoken else "en", "duration": transcript.audio.seconds}
        if transcript.wants_segments:
            answer["segments"] = json.dumps(more["chunks"], ensure_ascii=False)
        return answer


def compression_ratio(tokens: list[int], vocab_size: int) -> float:
    size = int(math.log2(vocab_size) / 8) + 1
    content = b"".join(token.to_bytes(size, "little") for token in tokens)
    return len(content) / len(zlib.compress(content))
