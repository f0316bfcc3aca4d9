"""Judges an answer: each output of a case gets a result for each measure that applies to it."""

import dataclasses
import itertools
import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from triton_builder.core.cases import OPEN_END, Array, Arrays, Case
from triton_builder.core.evidence import Measure
from triton_builder.system.large_arrays import pieces
from triton_builder.verification.measures.findings import first_difference
from triton_builder.verification.measures.parts import SLACK, Parts
from triton_builder.verification.measures.whole import FEW_ELEMENTS, relative_error
from triton_builder.verification.verdict import MEANS, Code, Result, Status, decide

if TYPE_CHECKING:  # they import torch, which a client must not
    from triton_builder.verification.measures.criteria import Criterion
    from triton_builder.verification.measures.rounding import Rounding

# The relative error that one operation adds in each precision. For fp32 it is that of a long sum.
NOISE = {"fp32": 2e-6, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3, "int8": 1e-2, "fp8": 4e-2}
NOISE_FACTOR = 5  # an error may be so many times what noise shows, which is only a sample
LAST_BIT, LAST_BIT_FACTOR = 2**-23, 10  # the same two, for the excuse of a float output
GROSS_DIVERGENCE = 20  # the bound on each case, in times the mean that is allowed
TIE_REACH = 2  # a few noisy runs do not show the furthest answer that a tie allows


@dataclass(frozen=True)
class Standard:
    """What a model's answers are held to."""

    limit: float
    # By output, the least magnitude that its error is relative to.
    scales: Mapping[str, float] = field(default_factory=dict)  # if it has few elements
    magnitudes: Mapping[str, float] = field(default_factory=dict)  # on special values
    criteria: Mapping[str, "Criterion"] = field(default_factory=dict)  # by output, in place of the limit
    random: Collection[str] = ()  # outputs that follow other noise than the expected ones did
    by_norm: Collection[str] = ()  # outputs in which a few elements may be far off
    json: Collection[str] = ()  # outputs whose texts hold scores
    # Parts and ties need the original at hand. Without it, the limit also bounds the share of integers that differ.
    rounding: "Rounding | None" = None
    parts: Mapping[str, Parts] = field(default_factory=dict)
    precision: str = "fp32"
    accepted: float | None = None  # the error that the user accepts on special values

    def for_wholes(self) -> "Standard":
        return dataclasses.replace(self, rounding=None, parts={})


class Mismatch(Exception):
    """An output is not the expected one."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.message)
        self.result = result


def compare(got: Arrays, expected: Arrays | Case, standard: Standard) -> dict[str, float]:
    """Returns the error of each output that passed, or raises Mismatch."""
    case = expected if isinstance(expected, Case) else Case({}, {}, expected)
    verdict = decide(judge(case, got, standard))
    if verdict.failure:
        raise Mismatch(verdict.failure)
    return {name: error for check in verdict.checks for name, error in check.errors.items()}


def judge(case: Case, got: Arrays, standard: Standard) -> Iterator[Result]:
    for name, want in case.outputs.items():
        if name in got:
            yield from _Output(case, name, np.atleast_1d(got[name]), np.atleast_1d(want), standard).results()
        else:
            yield Result(case, name, "shape", "failed", message=f"output '{name}' is missing")


@dataclass(frozen=True)
class _Output:
    case: Case
    name: str
    have: Array
    want: Array
    standard: Standard

    def results(self) -> list[Result]:
        have, want = self.have, self.want
        if self.name in self.standard.random:
            return [self._random()]
        if (have.dtype, have.shape) != (want.dtype, want.shape):
            return [self._failed("shape", f"is {have.dtype} {list(have.shape)}, not {want.dtype} {list(want.shape)}")]
        if want.dtype.kind == "O":
            return [self._texts()]
        results = self._floats() if want.dtype.kind == "f" else self._integers()
        if all(result.status != "failed" for result in results):
            return results
        excuse = self._excuse(whole=results[0])
        return [excuse] if excuse else results

    def _random(self) -> Result:
        """Other noise may decide its length too, so it need only be of the same kind."""
        have, want = self.have, self.want
        if (have.dtype, have.ndim) != (want.dtype, want.ndim):
            return self._failed(
                "shape", f"is {have.dtype} {list(have.shape)}, not like {want.dtype} {list(want.shape)}"
            )
        if want.dtype.kind == "f" and (np.isnan(have).any() or (np.isinf(have).any() and not np.isinf(want).any())):
            return self._failed("finite", "has NaN or infinite values")
        return Result(self.case, self.name, "error", "not compared")

    def _texts(self) -> Result:
        for text, wanted in zip(self.have.flat, self.want.flat, strict=True):
            if self.name in self.standard.json and wanted != OPEN_END:
                if difference := first_difference(json.loads(text), json.loads(wanted), self.standard.limit):
                    return self._failed("text", difference)
                continue
            start = wanted.removesuffix(OPEN_END)
            matches = text.startswith(start) if wanted.endswith(OPEN_END) else text == wanted
            if not matches:
                return self._failed("text", f"has {text!r:.200}, not {start!r:.200}")
        return Result(self.case, self.name, "text", "passed")

    def _floats(self) -> list[Result]:
        """Returns the result of the whole output first, as `_integers` does."""
        error = self._error_of(self.have)
        if error == math.inf:
            return [self._failed("finite", "has NaN or infinite values")]
        criterion = self.standard.criteria.get(self.name)
        limit = criterion.error_limit if criterion else self.standard.limit
        whole = self._bounded("error", error, limit, f"is off by {error:.2g}, and the tolerance is {limit:.2g}")
        if criterion is None:
            return [whole, *(self._wrong_part() if whole.status == "passed" else ())]
        return self._with_criterion(whole, criterion)

    def _with_criterion(self, whole: Result, criterion: "Criterion") -> list[Result]:
        if not self.want.size:
            return [whole]
        measured = dataclasses.replace(whole, measure=criterion.of_error(whole.value))
        return [measured, *map(self._by_criterion, criterion.measures(self.have, self.want))]

    def _by_criterion(self, measure: Measure) -> Result:
        holds = measure.kind in MEANS or measure.excess <= 1  # a mean is decided over all cases
        if measure.kind == "divergence" and not measure.value <= GROSS_DIVERGENCE * measure.limit:
            measure = measure.model_copy(update={"limit": GROSS_DIVERGENCE * measure.limit})
            holds = False
        code: Code = "error" if measure.kind == "norm_error" else measure.kind
        message = f"for output '{self.name}', {measure}"
        status: Status = "passed" if holds else "failed"
        return Result(self.case, self.name, code, status, measure.value, measure.limit, message, measure=measure)

    def _wrong_part(self) -> list[Result]:
        """Returns a result if some part is off by more than its tolerance, and more than rounding moves it."""
        parts, limit = self.standard.parts.get(self.name), SLACK * self.standard.limit
        if parts is None:
            return []
        for allowance in itertools.chain([None], self._allowances()):
            worst = parts.worst(self.have, self.want, allowance)
            if worst.error <= limit:
                return []
        fault = f"is off by {worst.error:.2g} {worst.place}, and the tolerance for a part is {limit:.2g}"
        return [self._bounded("part", worst.error, limit, fault)]

    def _allowances(self) -> Iterator[Array]:
        """Yields how far the model's precision may move each element, after each noisy run. It only grows."""
        rounding, noise = self.standard.rounding, NOISE[self.standard.precision]
        if rounding and not rounding.sees_inside:
            peak = np.abs(self.want).max(initial=0, where=np.isfinite(self.want))
            yield np.broadcast_to(NOISE_FACTOR * noise * peak, self.want.shape)
        for moved in self._movements(noise):
            # Noise cannot show what happens just below a ReLU's zero, which is as much as to the values above it.
            usual = np.median(moved[moved > 0]) if moved.any() else 0
            yield NOISE_FACTOR * np.where(self.want == 0, np.maximum(moved, usual), moved)

    def _integers(self) -> list[Result]:
        """Integers and bools are exact, except that up to the limit's share of them may be decided by ties."""
        count = sum(int(np.count_nonzero(got != wanted)) for got, wanted in pieces(self.have, self.want))
        criterion, rounding = self.standard.criteria.get(self.name), self.standard.rounding
        share = count / max(self.want.size, 1)
        limit = criterion.error_limit if criterion else self.standard.limit
        fault = f"differs in {count} of {self.want.size} elements"
        whole = self._bounded("elements", share, limit, f"{fault}, and the tolerance is a share of {limit:.2g}")
        if criterion:
            return self._with_criterion(whole, criterion)
        can_find_ties = rounding and (rounding.sees_inside or self.standard.precision == "fp32")
        if count and whole.status == "passed" and can_find_ties and not self._are_ties(self.standard.precision):
            return [self._bounded("elements", share, 0, f"{fault}, and no tie decides them")]
        return [whole]

    def _are_ties(self, precision: str) -> bool:
        """Whether rounding in this precision changes every element that differs, and reaches about as far."""
        differs = self.have != self.want
        furthest = np.abs(self.have[differs].astype(np.float64) - self.want[differs]).max(initial=0)
        return any(
            moved[differs].all() and furthest <= TIE_REACH * moved.max()
            for moved in self._movements(NOISE_FACTOR * NOISE[precision])
        )

    def _excuse(self, whole: Result) -> Result | None:
        """Returns what stands in place of this output's failure, if anything does."""
        if not whole.is_numeric:
            return None
        if (bound := self._bound_by_rounding(whole)) is not None:  # always fp32's, whatever the precision
            message = f"rounding decides output '{self.name}' in the original itself"
            return dataclasses.replace(whole, status="excused", excuse="rounding", limit=bound, message=message)
        accepted = self.standard.accepted
        if accepted and self.case.is_special and self._holds_within(accepted, whole):
            return dataclasses.replace(whole, status="excused", excuse="accepted", limit=accepted)
        return None

    def _holds_within(self, limit: float, whole: Result) -> bool:
        looser = dataclasses.replace(self, standard=dataclasses.replace(self.standard, limit=limit))
        return whole.value <= limit and not looser._wrong_part()

    def _bound_by_rounding(self, whole: Result) -> float | None:
        """Returns the error that noise in fp32's last bits accounts for, if that covers the output's."""
        if whole.code == "elements":
            return whole.value if self._are_ties("fp32") else None
        if whole.code != "error" or not (self.case.is_special or self.case.is_recorded):
            return None
        for moved in self._movements(LAST_BIT):
            bound = LAST_BIT_FACTOR * self._error_of(self.want + moved)
            if whole.value <= bound < math.inf:
                return None if self._wrong_part() else bound
        return None

    def _movements(self, noise: float) -> Iterator[Array]:
        if self.standard.rounding:
            casts_inputs = noise >= NOISE["fp16"]
            yield from self.standard.rounding.movements(self.case, self.name, noise, in_inputs=casts_inputs)

    def _error_of(self, values: Array) -> float:
        least = self.standard.scales.get(self.name, 0) if self.want.size < FEW_ELEMENTS else 0
        if self.case.is_special:  # silence may give almost zero
            least = self.standard.magnitudes.get(self.name, least)
        return relative_error(values, self.want, least, by_norm=self.name in self.standard.by_norm)

    def _bounded(self, code: Code, value: float, limit: float, fault: str) -> Result:
        status: Status = "passed" if value <= limit else "failed"
        return Result(self.case, self.name, code, status, value, limit, f"output '{self.name}' {fault}")

    def _failed(self, code: Code, fault: str) -> Result:
        return Result(self.case, self.name, code, "failed", message=f"output '{self.name}' {fault}")
