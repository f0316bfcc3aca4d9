"""Measures an artifact by its criteria over a whole set of cases."""

from collections.abc import Sequence

from triton_builder.core.cases import Case
from triton_builder.core.evidence import Check, LeftOut, Measure
from triton_builder.core.runner import Runner
from triton_builder.verification.artifact import WrongAnswer, check_or_leave_out, infer
from triton_builder.verification.compare import Mismatch, compare
from triton_builder.verification.criteria import agreement, excess
from triton_builder.verification.tolerance import Tolerance

MOST_EXCESS = 2  # a few rows give only a rough share


def measures_of(runners: Sequence[Runner], cases: Sequence[Case], tolerance: Tolerance) -> list[Measure]:
    """Raises WrongAnswer if too few rows agree."""
    served = [case.served() for case in cases if tolerance.judges and all(one.size for one in case.outputs.values())]
    answers, measures = [infer(runners, case.inputs) for case in served], list[Measure]()
    for name, judge in tolerance.judges.items() if served else ():
        pairs = [(got[name], case.outputs[name]) for got, case in zip(answers, served, strict=True)]
        errors = [compare({name: have}, {name: want}, float("inf"), tolerance.scales)[name] for have, want in pairs]
        measures += judge.of_all(pairs, errors)
        if (count := judge.criteria.top_k) and excess(measures[-1]) > 1:
            worst = min(range(len(pairs)), key=lambda index: agreement(*pairs[index], count).mean())
            message = f"for output '{name}' over {len(pairs)} cases, {measures[-1]}"
            raise WrongAnswer(
                runners, served[worst], Mismatch(message, errors[worst], min(excess(measures[-1]), MOST_EXCESS))
            )
    return measures


def check_unlike_calibration(
    runners: Sequence[Runner], cases: Sequence[Case], tolerance: Tolerance
) -> tuple[list[Check], list[LeftOut]]:
    """Checks generated cases, whose values a calibrated model may clip. Each must run, and give finite answers."""
    return check_or_leave_out(runners, cases, tolerance, lambda wrong: wrong.mismatch.is_numeric)
