"""The rules for Whisper's tokens: those that start a text, and the timestamps within it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .interfaces import Array, BadRequest

FRAMES_PER_TIMESTAMP = 2


@dataclass(frozen=True)
class WhisperTokens:
    start: int
    end: int  # the tokens below it are text
    previous: int | None  # it opens a prompt
    no_timestamps: int  # the tokens after it are times
    languages: dict[str, int]  # by code; none for an English model
    language_names: dict[str, str]  # their codes
    tasks: dict[str, int]
    forced: list[int | None]  # what older configs put after `start`; None is a language to detect
    latest_start: int | None  # the latest first timestamp

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    def language_code(self, name: str) -> str:
        code = name.strip().strip("<|>").lower()
        code = self.language_names.get(code, code)
        known = list(self.languages) or ["en"]
        if code not in known:
            raise BadRequest(f"language {name!r:.40} is not among this model's: {' '.join(sorted(known))}")
        return code

    def opening(self, language: str, task: str, *, timed: bool) -> list[int | None]:
        """Returns the tokens after `start`. None stands for the language, where it is to be detected."""
        if task not in ("", "transcribe", *self.tasks):
            raise BadRequest(f"task must be {' or '.join(sorted(self.tasks)) or 'transcribe'}, not {task!r:.40}")
        code = language and self.language_code(language)
        if not self.languages:
            tokens: list[int | None] = [token for token in self.forced if token is not None]
        elif code or task:
            tokens = [self.languages.get(code), self.tasks[task or "transcribe"]]
        else:
            tokens = list(self.forced) or [None]
        tokens = [token for token in tokens if token != self.no_timestamps]
        return tokens if timed else [*tokens, self.no_timestamps]

    def is_time(self, token: int) -> bool:
        return token > self.no_timestamps

    def keep_timestamps_in_order(self, new: Sequence[int], scores: Array) -> None:
        """A timestamp opens each phrase and another closes it, and time never runs backwards."""
        first = self.no_timestamps + 1
        scores[self.no_timestamps] = -np.inf
        if not new:
            scores[:first] = -np.inf
            if self.latest_start is not None:
                scores[first + self.latest_start + 1 :] = -np.inf
        elif not self.is_time(new[-1]):
            scores[first : max(new) + 1] = -np.inf
        elif len(new) > 1 and not self.is_time(new[-2]):  # a phrase has just closed
            scores[: self.end] = -np.inf
            scores[first : new[-1]] = -np.inf
        else:
            scores[first:] = -np.inf
        if np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf

    def whole_phrases(self, new: list[int]) -> tuple[list[list[int]], int | None]:
        """Returns the phrases to keep, and the frames that they cover if that is not the whole window.

        A phrase that the window has cut off is dropped, and is decoded again in the next.
        """
        is_time = [self.is_time(token) for token in new]
        ends = [index for index, pair in enumerate(itertools.pairwise(is_time), 1) if all(pair)]
        frames = None
        if not ends or is_time[-2:] == [False, True]:  # no phrase is cut off, so the whole window is used
            ends.append(len(new))
        else:  # the next window starts at the last closing time
            frames = (new[ends[-1] - 1] - self.no_timestamps - 1) * FRAMES_PER_TIMESTAMP
            ends[-1] += 1  # the next phrase's opening time
        return [new[start:end] for start, end in itertools.pairwise([0, *ends])], frames

    def as_context(self, phrase: list[int]) -> list[int]:
        """Returns a phrase without the next one's opening time."""
        return phrase[:-1] if len(phrase) > 2 and self.is_time(phrase[-2]) else phrase
