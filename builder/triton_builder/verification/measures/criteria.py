"""Measures outputs in the user's terms: by divergence, cosine similarity, top-k agreement or their function."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from triton_builder.core.cases import Array, Case
from triton_builder.core.errors import InputError, at, suggest
from triton_builder.core.evidence import Measure, MeasureKind
from triton_builder.sources.eager.modules import find_callable
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.spec.criteria import EVERY_OUTPUT, Criteria
from triton_builder.verification.measures.whole import divergences, least_cosine

GROSS_ERROR = 0.25  # a share of rows would let through an export that is wrong at one size, and a cosine any scale


@dataclass(frozen=True)
class Criterion:
    """One output's criteria."""

    output: str
    criteria: Criteria
    function: Callable[..., object] | None
    error_limit: float  # on the relative error of each case

    def of_error(self, error: float) -> Measure | None:
        """Returns the relative error as a measure, if the user has named it."""
        if self.criteria.norm_error:
            return self._measure("norm_error", "error by norm", error, self.criteria.norm_error)
        return self._measure("error", "relative error", error, self.criteria.error) if self.criteria.error else None

    def measures(self, have: Array, want: Array) -> Iterator[Measure]:
        criteria = self.criteria
        if criteria.divergence:
            yield self._measure(
                "divergence", "KL divergence", float(divergences(have, want).mean()), criteria.divergence
            )
        if criteria.cosine:
            yield self._measure("cosine", "cosine similarity", least_cosine(have, want), criteria.cosine)
        if self.function:
            with reported_as(InputError, f"{criteria.function} failed"):
                value = float(self.function(want.copy(), have.copy()))  # type: ignore[arg-type]
            yield self._measure("function", str(criteria.function).rpartition(":")[2], value, criteria.at_most or 0)
        if criteria.top_k:
            share = float(_agreement(have, want, criteria.top_k).mean())
            yield self._measure("top_k", f"top-{criteria.top_k} agreement", share, criteria.agreement)

    def _measure(self, kind: MeasureKind, label: str, value: float, limit: float) -> Measure:
        return Measure(output=self.output, kind=kind, label=label, value=value, limit=limit)


def criteria_by_output(
    written: Mapping[str, Criteria], cases: Sequence[Case], usual_limit: float, folder: Path
) -> dict[str, Criterion]:
    """`cases` are those whose rows count towards an agreement. `usual_limit` is that of the model's precision."""
    outputs = cases[0].outputs
    floats = [name for name, array in outputs.items() if array.dtype.kind == "f"]
    named = dict.fromkeys(floats, written[EVERY_OUTPUT]) if EVERY_OUTPUT in written else {}
    named |= {name: criteria for name, criteria in written.items() if name != EVERY_OUTPUT}
    found = {}
    for name, criteria in named.items():
        with at("tolerance"):
            if name not in outputs:
                hint = suggest(name, [*outputs, *Criteria.model_fields])
                raise InputError(f"there is no output or criterion '{name}'; {hint}")
            if criteria.cosine or criteria.top_k or criteria.divergence:
                _require_vectors(name, np.atleast_1d(outputs[name]), criteria.top_k or 1)
            function = find_callable(folder, criteria.function) if criteria.function else None
        limit = _error_limit(criteria, [case.outputs[name] for case in cases], usual_limit)
        found[name] = Criterion(name, criteria, function, limit)
    return found


def _require_vectors(name: str, answer: Array, top_k: int) -> None:
    if answer.dtype.kind != "f":
        raise InputError(f"divergence, cosine and top_k need floats, and '{name}' is {answer.dtype}")
    if answer.shape[-1] <= top_k:
        raise InputError(f"'{name}' has only {answer.shape[-1]} along its last axis, so any answer would pass")


def _error_limit(criteria: Criteria, answers: Sequence[Array], usual_limit: float) -> float:
    if limit := criteria.error or criteria.norm_error:
        return limit
    if criteria.function or criteria.divergence:  # both bound each case themselves
        return math.inf
    if criteria.cosine:
        return GROSS_ERROR
    # If so few classes ever win, an artifact that always gave those would agree on every row.
    winners = {winner for answer in answers if answer.size for winner in np.unique(answer.argmax(-1))}
    return GROSS_ERROR if len(winners) > (criteria.top_k or 1) else usual_limit


def _agreement(have: Array, want: Array, count: int) -> Array:
    """Returns, for each vector along the last axis, whether the reference's best is among the artifact's best.

    A class that draws level with it is ahead of it, unless the two are level in the reference too.
    """
    best = want.argmax(-1)[..., None]
    is_ahead = (have >= np.take_along_axis(have, best, -1)) & (want < np.take_along_axis(want, best, -1))
    return np.asarray(is_ahead.sum(-1) < count)
