"""Runs a decoding task in this process, with eager PyTorch behind its calls."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from triton_builder.core.cases import Array, Arrays
from triton_builder.serving.repository.gatherer import gatherer_graph
from triton_builder.sources.eager.precision import COMPUTE_TYPE
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.tasks.in_process import answer_from
from triton_builder.tasks.reference import EagerModels, LibraryReference
from triton_builder.tasks.runtime.decoding import Decoding
from triton_builder.tasks.runtime.engine import Engine

ULPS = 4
GAP_DEVIATIONS = 2.5


@dataclass(frozen=True)
class Choice:
    """One greedy choice of a token."""

    index: int
    options: int
    is_tie: bool  # within the served models' precision and tolerance
    is_tie_in_fp32: bool


class LocalTask(EagerModels):
    def __init__(self, reference: LibraryReference, kind: type[Decoding], folder: Path) -> None:
        super().__init__(reference)
        project = reference.project
        self.served = kind(folder, self._note_choice)
        self._gatherer = onnxruntime.InferenceSession(gatherer_graph(), providers=["CPUExecutionProvider"])
        precisions = [project.spec.models[name].precision for name in project.needs(reference.name)]
        self._rounding = ULPS * max(torch.finfo(COMPUTE_TYPE[precision]).eps for precision in precisions)
        self._tolerance = project.tolerance(reference.name)
        # Logits that are off by s have a divergence of about s² / 2, and the gap between two is off by s times √2.
        judged = project.criteria(reference.task.model).get("logits")
        self._gap_error = GAP_DEVIATIONS * 2 * math.sqrt(judged.divergence or 0) if judged else 0
        self._disturb: Callable[[Array], Array] | None = None
        self.choices: list[Choice] = []  # of the last request; a beam search makes none

    def answer(self, inputs: Arrays) -> Arrays:
        """Returns a request's responses, joined."""
        self.choices = []
        return answer_from(Engine(self, self.served.decoder, self.served.loop_for), inputs)

    def beams_tie(self, inputs: Arrays, answer: Arrays) -> bool:
        """Whether an error in the logits that the tolerance allows changes the answer of a beam search.

        Beams often tie without changing the winner, so it is tried with noise.
        """
        if self.served.generation.num_beams == 1:
            return False
        choices, texts = self.choices, [name for name, array in answer.items() if array.dtype.kind == "O"]
        try:
            for sign in (1, -1):
                self._disturb = functools.partial(self._with_noise, np.random.default_rng(0), sign)
                noisy = self.answer(inputs)
                if any(not np.array_equal(noisy[name], answer[name]) for name in texts):
                    return True
            return False
        finally:
            self._disturb, self.choices = None, choices

    def call(self, model: str, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        if model not in self._reference.project.spec.models:
            return list(self._gatherer.run(outputs, inputs))
        results = super().call(model, inputs, outputs)
        if self._disturb and outputs[0] == "logits":
            results[0] = self._disturb(results[0])
        return results

    def _with_noise(self, generator: np.random.Generator, sign: int, logits: Array) -> Array:
        finite = logits[np.isfinite(logits)]
        size = max(self._tolerance * finite.std(), self._rounding * np.abs(finite).max(), self._gap_error)
        return np.asarray(logits + sign * size * generator.uniform(-0.5, 0.5, logits.shape), logits.dtype)

    def _note_choice(self, scores: Array) -> None:
        allowed = np.sort(scores[np.isfinite(scores)])
        gap = allowed[-1] - allowed[-2] if len(allowed) > 1 else np.inf
        spread, peak = allowed.std(), np.abs(allowed[-2:]).max()
        margin = max(self._tolerance * spread, self._rounding * peak, self._gap_error)
        fp32_margin = min(margin, DEFAULT_TOLERANCE["fp32"] * spread)
        self.choices.append(Choice(int(scores.argmax()), len(scores), gap <= margin, gap <= fp32_margin))
