"""Runs a decoding task in this process, with eager PyTorch behind its calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from triton_builder.core.cases import Array, Arrays, joined
from triton_builder.core.errors import BuilderError, CheckError, InputError
from triton_builder.serving.repository.gatherer import gatherer_graph
from triton_builder.sources.eager.precision import COMPUTE_TYPE
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.tasks.original import EagerModels, Original
from triton_builder.tasks.runtime.engine import Engine
from triton_builder.tasks.runtime.interfaces import BadRequest
from triton_builder.tasks.runtime.task import Task

ULPS = 4


@dataclass(frozen=True)
class Choice:
    """One greedy choice of a token."""

    index: int
    options: int
    is_tie: bool  # within the served models' precision and tolerance
    is_tie_in_fp32: bool


@dataclass
class _Collected:
    responses: list[Arrays] = field(default_factory=list)
    error: Exception | None = None

    def send(self, outputs: Mapping[str, Array], *, final: bool) -> None:
        self.responses.append(dict(outputs))

    def fail(self, error: Exception) -> None:
        self.error = error

    def is_wanted(self) -> bool:
        return self.error is None


class LocalTask(EagerModels):
    def __init__(self, original: Original, kind: type[Task], folder: Path) -> None:
        super().__init__(original)
        project = original.project
        self.task = kind(folder, self._note_choice)
        self._gatherer = onnxruntime.InferenceSession(gatherer_graph(), providers=["CPUExecutionProvider"])
        precisions = [project.spec.models[name].precision for name in project.needs(original.name)]
        self._rounding = ULPS * max(torch.finfo(COMPUTE_TYPE[precision]).eps for precision in precisions)
        self._tolerance = project.tolerance(original.name)
        self.choices: list[Choice] = []  # of the last request

    def answer(self, inputs: Arrays) -> Arrays:
        """Returns a request's responses, joined."""
        engine, reply = Engine(self, self.task.settings["decoding"]), _Collected()
        self.choices = []
        try:
            for script in self.task.scripts(inputs, reply):
                engine.add(script, reply)
        except BadRequest as error:
            raise InputError(str(error)) from None
        while not engine.is_idle:
            engine.step()
        if isinstance(reply.error, BuilderError):
            raise reply.error
        if reply.error:
            raise CheckError(f"decoding fails: {type(reply.error).__name__}: {reply.error}") from reply.error
        return joined(reply.responses)

    def call(self, model: str, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        if model in self._original.project.spec.models:
            return super().call(model, inputs, outputs)
        return list(self._gatherer.run(outputs, inputs))

    def _note_choice(self, scores: Array) -> None:
        allowed = np.sort(scores[np.isfinite(scores)])
        gap = allowed[-1] - allowed[-2] if len(allowed) > 1 else np.inf
        spread, peak = allowed.std(), np.abs(allowed[-2:]).max()
        margin = max(self._tolerance * spread, self._rounding * peak)
        fp32_margin = min(margin, DEFAULT_TOLERANCE["fp32"] * spread)
        self.choices.append(Choice(int(scores.argmax()), len(scores), gap < margin, gap < fp32_margin))
