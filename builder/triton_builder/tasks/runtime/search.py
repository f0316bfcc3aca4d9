"""Finds the text after a prompt: greedily, by sampling or by beam search, as transformers' `generate` does."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np

from .activations import log_softmax, softmax
from .engine import Step
from .generation import Generation
from .interfaces import Array
from .request import Usage

Watch = Callable[[Array], None]  # sees the scores that a single text's next token is chosen from


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]  # the new ones, with the end token if it has one
    log_probability: float  # of them all; for a single text, only if the search is `scored`


@dataclass
class Search:
    generation: Generation
    prompt: Sequence[int]
    max_new: int
    usage: Usage
    watch: Watch | None = None
    restrict: Callable[[list[int], Array], None] | None = None  # may rule out further tokens after these new ones
    is_stopped: Callable[[list[int]], bool] | None = None  # whether these new tokens hold a stop string
    on_token: Callable[[list[int]], None] | None = None  # sees a single text grow; a beam may still be dropped
    scored: bool = False

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.generation.seed)

    def run(self, logits: Array) -> Generator[Step, Array, Hypothesis]:
        """Takes the logits after the prompt, and yields the steps that the engine is to run."""
        return self._beam_search(logits) if self.generation.num_beams > 1 else self._single_text(logits)

    def has_ended(self, new: list[int]) -> bool:
        """Whether a text ends by itself, and not for its length."""
        return new[-1] in self.generation.eos_token_id or bool(self.is_stopped and self.is_stopped(new))

    def _single_text(self, logits: Array) -> Generator[Step, Array, Hypothesis]:
        new: list[int] = []
        log_probability = 0.0
        while True:
            scores = self._adjusted(logits[0], new)
            if self.watch:
                self.watch(scores)
            new.append(self._sampled(scores) if self.generation.do_sample else int(scores.argmax()))
            self.usage.add_output_token()
            if self.scored:
                log_probability += float(log_softmax(scores)[new[-1]])
            if len(new) >= self.max_new or self.has_ended(new):
                return Hypothesis(new, log_probability)
            if self.on_token:
                self.on_token(new)
            logits = yield Step(new[-1:])

    def _sampled(self, scores: Array) -> int:
        tokens, tempered = self.generation.candidates(scores)
        return int(self._random.choice(tokens, p=softmax(tempered)))

    def _beam_search(self, logits: Array) -> Generator[Step, Array, Hypothesis]:
        width = self.generation.num_beams
        beams: list[Hypothesis] = [Hypothesis([], 0.0)]
        finished: list[Hypothesis] = []
        while True:
            continuations = self._best_continuations(beams, logits)
            self.usage.add_output_token()
            beams, parents = [], []
            for rank, (parent, text) in enumerate(continuations):
                is_done = len(text.tokens) >= self.max_new or self.has_ended(text.tokens)
                if is_done and rank < width:
                    finished.append(text)
                elif not is_done and len(beams) < width:
                    beams.append(text)
                    parents.append(parent)
            finished = sorted(finished, key=self._score, reverse=True)[:width]
            if not beams or (len(finished) == width and not self._may_beat(beams[0], finished[-1])):
                return finished[0]
            logits = yield Step([beam.tokens[-1] for beam in beams], parents)

    def _best_continuations(self, beams: Sequence[Hypothesis], logits: Array) -> list[tuple[int, Hypothesis]]:
        """Returns each with the index of its beam, the best first. They are enough even if every beam ends."""
        generation = self.generation
        per_beam = max(2, 1 + len(generation.eos_token_id))
        totals: Array = np.full(logits.shape, -np.inf, np.float32)
        for index, beam in enumerate(beams):
            scores = self._adjusted(log_softmax(logits[index]), beam.tokens)
            tokens: Array | slice = slice(None)
            if generation.do_sample:
                tokens, scores = generation.candidates(scores, at_least=per_beam)
            if generation.renormalize_logits:
                scores = log_softmax(scores)
            totals[index, tokens] = scores + beam.log_probability
        totals = totals.reshape(-1)
        # The best under Gumbel noise are a sample without replacement.
        keys = totals + self._random.gumbel(size=len(totals)) if generation.do_sample else totals
        count = min(per_beam * generation.num_beams, len(totals))
        best = np.argpartition(keys, -count)[-count:]
        continuations = []
        for place in best[np.lexsort((best, -totals[best]))].tolist():
            parent, token = divmod(place, logits.shape[1])
            if totals[place] > -np.inf:
                continuations.append((parent, Hypothesis([*beams[parent].tokens, token], float(totals[place]))))
        if not continuations:
            raise ArithmeticError("the generation config rules out every token")
        return continuations

    def _score(self, text: Hypothesis, length: int | None = None) -> float:
        return float(text.log_probability / (length or len(text.tokens)) ** self.generation.length_penalty)

    def _may_beat(self, beam: Hypothesis, finished: Hypothesis) -> bool:
        early_stopping = self.generation.early_stopping
        if early_stopping is True:
            return False
        gains_by_length = early_stopping == "never" and self.generation.length_penalty > 0
        return self._score(beam, self.max_new if gains_by_length else None) > self._score(finished)

    def _adjusted(self, logits: Array, new: list[int]) -> Array:
        scores = np.array(logits, np.float32)
        if np.isnan(scores).any():
            raise ArithmeticError("the decoder's logits hold NaN")
        self.generation.adjust(scores, self.prompt, new, self.max_new)
        if self.restrict:
            self.restrict(new, scores)
        return scores
