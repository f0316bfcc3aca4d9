"""Judges outputs by cosine similarity, top-k agreement or the user's own function."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.errors import InputError, at, suggest
from triton_builder.core.evidence import Measure
from triton_builder.sources.eager.modules import find_callable
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.spec.criteria import EVERY_OUTPUT, Criteria

GROSS_ERROR = 0.5  # a share of rows would let through an export that is wrong at one size


@dataclass(frozen=True)
class Judge:
    output: str
    criteria: Criteria
    function: Callable[..., object] | None

    @property
    def error_limit(self) -> float:
        """On the relative error of each case."""
        return self.criteria.error or (math.inf if self.function else GROSS_ERROR)

    def of_case(self, have: Array, want: Array) -> Iterator[Measure]:
        """Yields the measures that each case must meet."""
        if self.criteria.cosine:
            yield self._measure("cosine", "cosine similarity", _least_cosine(have, want), self.criteria.cosine)
        if self.function:
            with reported_as(InputError, f"{self.criteria.function} failed"):
                value = float(self.function(want.copy(), have.copy()))  # type: ignore[arg-type]
            name = str(self.criteria.function).rpartition(":")[2]
            yield self._measure("function", name, value, self.criteria.at_most or 0)

    def of_all(self, pairs: Sequence[tuple[Array, Array]], errors: Sequence[float]) -> Iterator[Measure]:
        """Yields each criterion's worst value over these cases, and the share of their rows that agree."""
        if self.criteria.error:
            yield self._measure("error", "relative error", max(errors), self.criteria.error)
        for alike in zip(*(list(self.of_case(*pair)) for pair in pairs), strict=True):
            yield max(alike, key=excess)
        if count := self.criteria.top_k:
            share = float(np.concatenate([agreement(*pair, count) for pair in pairs]).mean())
            yield self._measure("top_k", f"top-{count} agreement", share, self.criteria.agreement)

    def _measure(self, kind: str, label: str, value: float, limit: float) -> Measure:
        return Measure.model_validate(
            {"output": self.output, "kind": kind, "label": label, "value": value, "limit": limit}
        )


def judges_of(criteria: Mapping[str, Criteria], outputs: Arrays, folder: Path) -> dict[str, Judge]:
    floats = [name for name, array in outputs.items() if array.dtype.kind == "f"]
    named = dict.fromkeys(floats, criteria[EVERY_OUTPUT]) if EVERY_OUTPUT in criteria else {}
    judges = {}
    for name, own in (named | {name: own for name, own in criteria.items() if name != EVERY_OUTPUT}).items():
        with at("tolerance"):
            if name not in outputs:
                hint = suggest(name, [*outputs, *Criteria.model_fields])
                raise InputError(f"there is no output or criterion '{name}'; {hint}")
            if (own.cosine or own.top_k) and name not in floats:
                raise InputError(f"cosine and top_k need floats, and '{name}' is {outputs[name].dtype}")
            if (own.cosine or own.top_k) and (width := np.atleast_1d(outputs[name]).shape[-1]) <= (own.top_k or 1):
                raise InputError(f"'{name}' has only {width} along its last axis, so any answer would pass")
            judges[name] = Judge(name, own, find_callable(folder, own.function) if own.function else None)
    return judges


def excess(measure: Measure) -> float:
    """Returns by what factor the artifact's error would have to shrink to meet the limit. Up to 1, it is met."""
    value, limit = measure.value, measure.limit
    if measure.kind in ("cosine", "top_k"):
        value, limit = 1 - value, 1 - limit
    if math.isclose(value, limit, abs_tol=1e-12):
        return 1
    ratio = math.inf if math.isnan(value) else max(value, 0) / max(limit, 1e-12)
    return math.sqrt(ratio) if measure.kind == "cosine" else ratio


def agreement(have: Array, want: Array, count: int) -> Array:
    """Returns, for each vector along the last axis, whether the reference's best is among the artifact's best."""
    have, want = (array.reshape(-1, array.shape[-1]) for array in (have, want))
    return np.asarray((have > np.take_along_axis(have, want.argmax(1)[:, None], 1)).sum(1) < count)


def _least_cosine(have: Array, want: Array) -> float:
    have, want = (np.where(np.isfinite(want), array, 0).astype(np.float64) for array in (have, want))
    norms = [np.linalg.norm(array, axis=-1) for array in (have, want)]
    cosines = (have * want).sum(-1) / np.maximum(norms[0] * norms[1], 1e-300)
    return float(np.where((norms[0] == 0) & (norms[1] == 0), 1, cosines).min(initial=1))
