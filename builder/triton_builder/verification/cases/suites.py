"""The two forms in which cases are checked: each alone, or in a sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from triton_builder.core.cases import Arrays, Case
from triton_builder.core.contract import Sizes


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    counts_rows: bool = False  # towards a divergence or an agreement, which edge cases and repeats would distort
    holds_tolerance: bool = True  # if not, each must only run and give finite answers


@dataclass(frozen=True)
class Rollout:
    """A sequence of requests in which the artifact carries its own state, so that a drift shows."""

    why: str
    sizes: Sizes  # under which its check is recorded
    start: Arrays  # the inputs that are carried, at the first step
    steps: list[Case]  # each has the other inputs, and the outputs to expect
    carry: Callable[[int, Arrays, Arrays], Arrays]  # from a step's number, inputs and outputs to what the next takes
    fix: str  # for a drift
