"""Defines the results of `tune`: the candidates that it tried, and the best one."""

from pathlib import Path
from typing import Any, Literal

from triton_builder.core.contract import Frozen
from triton_builder.performance.measurement.results import Percentile, Result, Saved

Settings = dict[str, Any]  # keys of a model in the spec


class Candidate(Frozen):
    settings: Settings  # that differ from the spec's
    outcome: Literal["measured", "over budget", "refused"]
    reason: str | None = None  # for a refusal
    error: float | None = None  # against PyTorch
    result: Result | None = None

    @property
    def throughput(self) -> float:
        return self.result.throughput if self.result else 0

    @property
    def label(self) -> str:
        return ", ".join(_pairs(self.settings)) or "as in the spec"


def _pairs(settings: Settings) -> list[str]:
    pairs = []
    for key, value in settings.items():
        pairs += [f"{key}.{pair}" for pair in _pairs(value)] if isinstance(value, dict) else [f"{key}={value}".lower()]
    return pairs


class Tuned(Frozen):
    model: str
    candidates: list[Candidate]  # the first is the spec as it stands
    winner: int | None  # an index; None if none met the budget
    finished: bool  # within the time limit
    interrupted: bool = False


class TuneReport(Saved):
    server: str
    latency_budget: float | None
    percentile: Percentile
    models: list[Tuned]
    spec: Path | None  # where the winners were written, if any beat its model's own settings
    overrides: list[str]  # that every candidate had, and that are not written
    failures: list[str]
