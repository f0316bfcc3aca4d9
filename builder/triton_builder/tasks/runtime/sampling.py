"""Chooses each next token, by the settings of transformers' generation config and those of a request."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from .interfaces import Array, Settings

Watch = Callable[[Array], None]  # sees the scores that each choice is made from


class Chooser:
    def __init__(self, settings: Settings, prompt: Sequence[int], most_new: int, watch: Watch | None = None) -> None:
        self._settings, self._prompt, self._most_new, self._watch = settings, list(prompt), most_new, watch
        self._random = np.random.default_rng(settings.get("seed"))
        self.new: list[int] = []

    @property
    def has_ended(self) -> bool:
        """Whether it chose a token that ends a text."""
        return bool(self.new) and self.new[-1] in self._settings["eos_token_id"]

    @property
    def is_done(self) -> bool:
        return self.has_ended or len(self.new) >= self._most_new

    def choose(self, logits: Array, restrict: Callable[[Array], None] | None = None) -> int:
        """Appends the next token to `new`, and returns it. `restrict` may rule out further tokens."""
        if np.isnan(scores := np.array(logits, np.float32)).any():
            raise ArithmeticError("the decoder's logits hold NaN")
        self._penalize(scores)
        self._rule_out(scores)
        if restrict:
            restrict(scores)
        if self._watch:
            self._watch(scores)
        self.new.append(self._sampled(scores) if self._settings["do_sample"] else int(scores.argmax()))
        return self.new[-1]

    def _penalize(self, scores: Array) -> None:
        if (penalty := self._settings["repetition_penalty"]) != 1:
            seen = [*self._prompt, *self.new]
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        each, once = (self._settings.get(f"{kind}_penalty", 0) for kind in ("frequency", "presence"))
        for token, count in Counter(self.new if each or once else ()).items():
            scores[token] -= each * count + once

    def _rule_out(self, scores: Array) -> None:
        settings, tokens = self._settings, [*self._prompt, *self.new]
        phrases = [
            words for words in settings["bad_words_ids"] if words[1:] or words[0] not in settings["eos_token_id"]
        ]
        if size := settings["no_repeat_ngram_size"]:
            phrases += [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
        scores[[words[-1] for words in phrases if tokens[len(tokens) + 1 - len(words) :] == words[:-1]]] = -np.inf
        if len(tokens) < settings["min_length"] or len(self.new) < settings["min_new_tokens"]:
            scores[settings["eos_token_id"]] = -np.inf
        forced_first = settings["forced_bos_token_id"] if len(self._prompt) == 1 else []
        for forced, place in ((forced_first, 0), (settings["forced_eos_token_id"], self._most_new - 1)):
            if forced and len(self.new) == place:
                scores[:] = -np.inf
                scores[forced] = 0
        at_start = settings["begin_suppress_tokens"] if len(self.new) == bool(forced_first) else []
        scores[[token for token in (*settings["suppress_tokens"], *at_start) if token < len(scores)]] = -np.inf

    def _sampled(self, scores: Array) -> int:
        settings = self._settings
        count = min(settings["top_k"] or len(scores), len(scores))
        best = np.argpartition(scores, -count)[-count:]
        best = best[np.lexsort((best, -scores[best]))]
        weights = np.exp((scores[best].astype(np.float64) - scores[best[0]]) / settings["temperature"])
        is_kept = (np.cumsum(weights) - weights < settings["top_p"] * weights.sum()) & (weights >= settings["min_p"])
        return int(self._random.choice(best[is_kept], p=weights[is_kept] / weights[is_kept].sum()))
