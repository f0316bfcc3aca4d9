"""Turns the results of a check into its verdict. Nothing here runs a model, and nothing later changes the verdict."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from triton_builder.core.cases import Array, Case
from triton_builder.core.contract import BATCH, Sizes, describe
from triton_builder.core.errors import abridge
from triton_builder.core.evidence import Check, Excuse, LeftOut, Measure
from triton_builder.system.large_arrays import pieces

Status = Literal["passed", "failed", "excused", "not compared"]
Code = Literal[
    "run",  # the artifact raised an error
    "shape",  # an output is missing, or has another shape or dtype
    "finite",  # it has NaN or infinite values of its own
    "error",  # the relative error of a whole output
    "part",  # the same, of one part on its own scale
    "elements",  # the share of integers or bools that differ
    "text",
    "divergence",
    "cosine",
    "top_k",
    "function",
    "corner",  # nothing passed at a corner of the dims
    "variety",  # the expected answers were all alike
]
NUMERIC: Collection[Code] = ("error", "part", "elements", "divergence", "cosine", "top_k", "function")
MEANS: Collection[Code] = ("divergence", "top_k")  # these hold over all rows together
ALIKE = 1e-4  # answers closer than this, relatively, differ only by rounding
LARGEST_EXCESS_OF_A_SHARE = 2  # a few rows give only a rough share


@dataclass(frozen=True)
class Result:
    """What one measure says of one output of one case."""

    case: Case
    output: str
    code: Code
    status: Status
    value: float = 0
    limit: float = 0  # for an excuse, its bound
    message: str = ""  # what is wrong, unless it passed
    excuse: Excuse | None = None
    measure: Measure | None = None  # if it is one of the user's criteria
    profile: int | None = None  # the TensorRT profile that ran it

    @property
    def is_numeric(self) -> bool:
        return self.code in NUMERIC

    @property
    def excess(self) -> float | None:
        """How many times too large the error is. None for a fault that no higher precision mends."""
        if self.code == "finite":
            return math.inf
        if not self.is_numeric:
            return None
        if self.measure is None:
            return max(self.value / max(self.limit, 1e-30), 1)
        if self.code == "top_k":
            return min(self.measure.excess, LARGEST_EXCESS_OF_A_SHARE)
        return self.measure.excess


@dataclass(frozen=True)
class Verdict:
    failure: Result | None = None
    checks: Sequence[Check] = ()
    left_out: Sequence[LeftOut] = ()
    measures: Sequence[Measure] = ()

    @property
    def as_evidence(self) -> dict[str, Any]:
        return {"checks": list(self.checks), "left_out": list(self.left_out), "measures": list(self.measures)}

    @property
    def missed_on_noise(self) -> list[tuple[Sizes, str]]:
        """The sizes and the reason of each case on whose random cache a decoder was excused."""
        return [(one.sizes, one.why) for one in self.left_out if one.excuse == "unlike a real cache"]

    @property
    def notes(self) -> list[str]:
        """Says what was excused or not compared. What the user has accepted stands in the summary's table instead."""
        notes = []
        if excused := [one for one in self.left_out if one.excuse == "rounding"]:
            places = (f"'{one.output}' for {one.why.rpartition(': ')[2]}" for one in excused)
            notes.append(f"Rounding decides the original's own answer, so these are excused: {abridge(places, 3)}.")
        if clipped := [one.error for one in self.left_out if one.excuse == "unlike the calibration"]:
            notes.append(
                f"It holds only for inputs like its calibration data. It clips generated values, which puts "
                f"{len(clipped)} such answers off by up to {max(clipped):.2g}."
            )
        if noisy := self.missed_on_noise:
            notes.append(
                f"It holds for the caches of real texts. On caches of noise, 8 bits put {len(noisy)} answers beyond "
                "the tolerance, where the same export is right in fp32."
            )
        return notes


def decide(results: Iterable[Result], corners: Sequence[Sizes] = (), must_vary: Collection[str] = ()) -> Verdict:
    """Applies the rules below, and stops reading `results` at the first that has failed.

    1. No result has failed.
    2. A divergence or a top-k agreement holds over all its rows together.
    3. Each output has a pass at each of `corners`.
    4. The expected answers of the cases that passed are not all alike, for each output in `must_vary`.
    """
    seen = []
    for result in results:
        if result.status == "failed":
            return Verdict(failure=result)
        seen.append(result)
    passed = [result for result in seen if result.status == "passed"]
    means = _means(passed)
    failures = [
        *(result for result in means if result.status == "failed"),
        *_bare_corners(seen, corners),
        *_unvaried(passed, must_vary),
    ]
    if failures:
        return Verdict(failure=failures[0])
    per_case = [result for result in passed if result.code not in MEANS]
    return Verdict(None, _checks(passed), _left_out(seen), _worst_measures([*per_case, *means]))


def are_alike(cases: Iterable[Case], output: str) -> bool:
    """Whether no two rows of an output differ, so that an artifact which always gave one answer would pass."""
    answer_shapes: dict[object, tuple[int, ...]] = {}
    first_rows: dict[tuple[int, ...], Array] = {}
    for case in cases:
        answer = np.atleast_1d(case.outputs[output])
        input_shapes = tuple(array.shape for array in case.inputs.values())
        first_shape = answer_shapes.setdefault(input_shapes, answer.shape)
        if answer.shape != first_shape:  # its shape follows the data
            return False
        has_rows = len(answer) == case.sizes.get(BATCH)
        for row in map(np.atleast_1d, answer if has_rows else [answer]):
            first_row = first_rows.setdefault(row.shape, row)
            if _differ(first_row, row):
                return False
    return True


def _differ(one: Array, other: Array) -> bool:
    if one.dtype.kind != "f":
        return not np.array_equal(one, other)
    return not all(np.allclose(left, right, rtol=ALIKE, atol=0) for left, right in pieces(one, other))


def _means(passed: Sequence[Result]) -> list[Result]:
    """Returns one result for each criterion of MEANS, over all its rows. Its case is the one that fared worst."""
    by_criterion: dict[tuple[str, Code], list[Result]] = {}
    for result in passed:
        if result.code in MEANS:
            by_criterion.setdefault((result.output, result.code), []).append(result)
    means = []
    for (output, code), own in by_criterion.items():
        rows = [math.prod(result.case.outputs[output].shape[:-1]) for result in own]
        mean = float(np.average([result.value for result in own], weights=rows))
        worst = (min if code == "top_k" else max)(own, key=lambda result: result.value)
        assert worst.measure is not None
        measure = worst.measure.model_copy(update={"value": mean})
        means.append(
            dataclasses.replace(
                worst,
                status="passed" if measure.excess <= 1 else "failed",
                value=mean,
                measure=measure,
                message=f"for output '{output}' over {len(own)} cases, {measure}",
            )
        )
    return means


def _bare_corners(seen: Sequence[Result], corners: Sequence[Sizes]) -> Iterable[Result]:
    for output in dict.fromkeys(result.output for result in seen):
        own = [result for result in seen if result.output == output]
        for sizes in corners:
            here = [result for result in own if result.case.sizes == sizes]
            if not any(result.status == "passed" for result in here):
                reason = here[-1].message if here else "no case has those sizes"
                message = f"output '{output}' has no pass at {describe(sizes)}: {reason}"
                yield Result((here or own)[-1].case, output, "corner", "failed", message=message)


def _unvaried(passed: Sequence[Result], must_vary: Collection[str]) -> Iterable[Result]:
    for output in must_vary:
        cases = [result.case for result in passed if result.output == output]
        if cases and are_alike(cases, output):
            message = f"output '{output}' is the same in every case that passed, which proves nothing"
            yield Result(cases[0], output, "variety", "failed", message=message)


def _checks(passed: Sequence[Result]) -> list[Check]:
    """Returns one record for each case and profile, with the largest error of each output that passed."""
    checks: dict[object, Check] = {}
    for result in passed:
        if result.code in ("error", "elements", "text"):
            case = result.case
            empty = Check(sizes=case.sizes, why=case.why, errors={}, profile=result.profile)
            errors = checks.setdefault((id(case), result.profile), empty).errors
            errors[result.output] = max(result.value, errors.get(result.output, 0.0))
    return list(checks.values())


def _left_out(seen: Sequence[Result]) -> list[LeftOut]:
    return [
        LeftOut(
            sizes=result.case.sizes,
            why=result.case.why,
            output=result.output,
            excuse=result.excuse,
            error=result.value,
            bound=result.limit if result.status == "excused" else None,
        )
        for result in seen
        if result.excuse
    ]


def _worst_measures(results: Sequence[Result]) -> list[Measure]:
    worst: dict[tuple[str, str], Measure] = {}
    for measure in (result.measure for result in results if result.measure):
        key = measure.output, measure.kind
        worst[key] = max(worst.get(key, measure), measure, key=lambda one: one.excess)
    return list(worst.values())
