"""Chooses the sub-modules that stay in fp32: those that remove the most error for the least work."""

import math
from collections.abc import Collection

from triton_builder.core.evidence import is_within
from triton_builder.pipeline.worker.precision.sensitivity import Sensitivity

OVERHEAD = 1e-3  # of any island, as a share of all the work
SHOWN_LAYERS = 20


def with_more(kept: Collection[str], found: Sensitivity, excess: float, margin: float) -> list[str] | None:
    """Returns a larger set, which should shrink the error `excess` times, and by `margin` beyond that.

    None if nothing would stay lowered.
    """
    errors = {name: error for name, error in found.errors.items() if name and error and not is_within(name, kept)}
    if overflowing := [name for name, error in errors.items() if error == math.inf]:
        return _joined(kept, overflowing, found)

    def error_per_work(name: str) -> float:
        error = sum(own for inner, own in errors.items() if is_within(inner, [name]))
        work = sum(own for inner, own in found.work.items() if is_within(inner, [name]) and not is_within(inner, kept))
        return error / (work + OVERHEAD * found.total_work + 1)

    chosen: list[str] = []
    left = sum(errors.values())
    target = left * (margin / excess) ** 2 if excess < math.inf else left / 2  # the errors are squares
    for name in sorted(errors, key=error_per_work, reverse=True):
        if left > target and not is_within(name, chosen):
            chosen.append(name)
            left = sum(error for other, error in errors.items() if not is_within(other, chosen))
    return _joined(kept, chosen, found)


def with_culprit(kept: Collection[str], found: Sensitivity, culprit: str) -> list[str] | None:
    """Adds a sub-module that is known to go wrong. If it is in fp32 already, what feeds it is: the one around it."""
    while is_within(culprit, kept):
        culprit = culprit.rpartition(".")[0]
    return _joined(kept, [culprit], found) if culprit else None


def estimated_error(kept: Collection[str], found: Sensitivity) -> float:
    return math.sqrt(sum(error for name, error in found.errors.items() if not is_within(name, kept)))


def _joined(kept: Collection[str], chosen: Collection[str], found: Sensitivity) -> list[str] | None:
    names = {*kept, *chosen}
    outermost = sorted(name for name in names if not is_within(name, names - {name}))
    leaves_some = fp32_share(outermost, found) < 1 or not found.total_work
    return outermost if chosen and leaves_some else None


def fp32_share(kept: Collection[str], found: Sensitivity) -> float:
    lowered = sum(work for name, work in found.work.items() if not is_within(name, kept))
    return 1 - lowered / found.total_work if found.total_work else 0


def layer_errors(found: Sensitivity) -> dict[str, float]:
    """Returns the largest shares of the error. If any layers overflow, they share all of it."""
    errors = {name: 1.0 for name, error in found.errors.items() if error == math.inf} or found.errors
    largest = sorted((name for name in errors if errors[name]), key=errors.__getitem__, reverse=True)[:SHOWN_LAYERS]
    return {name: round(errors[name] / sum(errors.values()), 3) for name in largest}
