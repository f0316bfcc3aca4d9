"""Checks sequences of requests in which the artifact carries its own state, so that a drift shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from triton_builder.core.cases import Arrays, Case, at_least_1d
from triton_builder.core.contract import Sizes, describe
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Check
from triton_builder.core.runner import Runner
from triton_builder.verification.artifact import infer
from triton_builder.verification.compare import Mismatch
from triton_builder.verification.tolerance import Tolerance


@dataclass(frozen=True)
class Rollout:
    why: str
    sizes: Sizes  # under which its check is recorded
    start: Arrays  # the inputs that are carried, at the first step
    steps: list[Case]  # each has the other inputs, and the outputs to expect
    carry: Callable[[int, Arrays, Arrays], Arrays]  # from a step's number, inputs and outputs to what the next takes
    fix: str  # for a drift


def check_rollouts(runners: Sequence[Runner], rollouts: Sequence[Rollout], tolerance: Tolerance) -> list[Check]:
    return [_check(runners, rollout, tolerance) for rollout in rollouts]


def _check(runners: Sequence[Runner], rollout: Rollout, tolerance: Tolerance) -> Check:
    carried, worst = at_least_1d(rollout.start), dict[str, float]()
    for case in map(Case.served, rollout.steps):
        outputs = infer(runners, inputs := case.inputs | carried)
        try:
            errors = tolerance.compare(outputs, case.outputs)
        except Mismatch as mismatch:
            raise CheckError(
                f"it drifts from PyTorch in {rollout.why}: at request {case.step + 1} of {len(rollout.steps)} "
                f"({describe(case.sizes)}), {mismatch}",
                rollout.fix,
            ) from mismatch
        worst = {name: max(error, worst.get(name, 0)) for name, error in errors.items()}
        carried = rollout.carry(case.step, inputs, outputs)
    return Check(sizes=rollout.sizes, why=f"{rollout.why}, {len(rollout.steps)} requests", errors=worst)
