"""The two forms in which cases are checked: each alone, or in a sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from triton_builder.core.cases import Arrays, Case
from triton_builder.core.contract import Sizes
from triton_builder.core.evidence import Excuse


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    counts_rows: bool = False  # towards a divergence or an agreement, which edge cases and repeats would distort
    excuse: Excuse | None = None  # for a case that misses the tolerance, which must still run and be finite


@dataclass(frozen=True)
class Rollout:
    """A sequence of requests in which the artifact carries its own state, so that a drift shows."""

    why: str
    sizes: Sizes  # under which its check is recorded
    start: Arrays  # the inputs that are carried, at the first step
    steps: list[Case]  # each has the other inputs, and the outputs to expect
    carry: Callable[[int, Arrays, Arrays], Arrays]  # from a step's number, inputs and outputs to what the next takes
    fix: str  # for a drift
