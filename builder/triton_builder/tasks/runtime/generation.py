"""transformers' generation config, and what it does to the scores of the next token."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .interfaces import Array

RANGES = {
    "temperature": (0, 100),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "num_beams": (1, math.inf),
    "length_penalty": (-math.inf, math.inf),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-100, 100),
    "presence_penalty": (-100, 100),
}


@dataclass(frozen=True)
class Generation:
    """The settings that a task applies, by transformers' names and with its defaults. A limit of 0 is none."""

    max_length: int = 0
    max_new_tokens: int = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    stop_strings: list[str] = field(default_factory=list)
    bos_token_id: list[int] = field(default_factory=list)
    eos_token_id: list[int] = field(default_factory=list)
    decoder_start_token_id: list[int] = field(default_factory=list)
    forced_bos_token_id: list[int] = field(default_factory=list)
    forced_eos_token_id: list[int] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    bad_words_ids: list[list[int]] = field(default_factory=list)
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    # Only a request sets these.
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def new_tokens_after(self, prompt_length: int, context: int) -> int:
        """Returns how many tokens may follow a prompt."""
        room = context - prompt_length
        if self.max_new_tokens:
            return min(self.max_new_tokens, room)
        return min(self.max_length - prompt_length, room) if self.max_length else room

    def adjust(self, scores: Array, prompt: Sequence[int], new: Sequence[int], max_new: int) -> None:
        """Changes the scores in place, in the order of transformers' logits processors."""
        tokens = [*prompt, *new]
        self._penalize(scores, tokens, new)
        scores[self._banned_after(tokens)] = -np.inf
        is_short = len(tokens) < self.min_length if self.min_new_tokens is None else len(new) < self.min_new_tokens
        if is_short:
            scores[self.eos_token_id] = -np.inf
        forces_first = bool(self.forced_bos_token_id) and len(prompt) == 1
        if forces_first and not new:
            _force(scores, self.forced_bos_token_id)
        if self.forced_eos_token_id and len(new) == max_new - 1:
            _force(scores, self.forced_eos_token_id)
        is_first_choice = len(new) == (1 if forces_first else 0)
        suppressed = [*self.suppress_tokens, *(self.begin_suppress_tokens if is_first_choice else ())]
        scores[[token for token in suppressed if token < len(scores)]] = -np.inf

    def candidates(self, scores: Array, at_least: int = 1) -> tuple[Array, Array]:
        """Returns the tokens that sampling draws from, the likeliest first, and their scores at the temperature."""
        count = min(max(self.top_k, at_least), len(scores)) if self.top_k else len(scores)
        best = np.argpartition(scores, -count)[-count:]
        best = best[np.lexsort((best, -scores[best]))]
        tempered = scores[best].astype(np.float64) / self.temperature
        weights = np.exp(tempered - tempered[0])
        is_kept = (np.cumsum(weights) - weights < self.top_p * weights.sum()) & (weights >= self.min_p)
        is_kept[:at_least] = True
        return best[is_kept], tempered[is_kept]

    def _penalize(self, scores: Array, tokens: list[int], new: Sequence[int]) -> None:
        if (penalty := self.repetition_penalty) != 1:
            scores[tokens] = np.where(scores[tokens] < 0, scores[tokens] * penalty, scores[tokens] / penalty)
        if self.frequency_penalty or self.presence_penalty:
            for token, count in Counter(new).items():
                scores[token] -= self.frequency_penalty * count + self.presence_penalty

    def _banned_after(self, tokens: list[int]) -> list[int]:
        """Returns the tokens that would complete a bad word, or repeat an n-gram."""
        ends = [[token] for token in self.eos_token_id]
        phrases = [phrase for phrase in self.bad_words_ids if phrase not in ends]
        if size := self.no_repeat_ngram_size:
            phrases += [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
        return [phrase[-1] for phrase in phrases if _ends_with(tokens, phrase[:-1])]


def allowed_range(least: float, greatest: float) -> str:
    return f"at least {least}" if greatest == math.inf else f"from {least} to {greatest}"


def _ends_with(tokens: list[int], end: list[int]) -> bool:
    return not end or tokens[-len(end) :] == end


def _force(scores: Array, tokens: list[int]) -> None:
    scores[:] = -np.inf
    scores[tokens] = 0
