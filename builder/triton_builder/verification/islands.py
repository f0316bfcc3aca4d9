"""Chooses the sub-modules that stay in fp32: those that remove the most error for the least work."""

import math
from collections.abc import Collection, Iterable

from triton_builder.verification.sensitivity import Sensitivity

OVERHEAD = 1e-3  # of any island, as a share of all the work
SHOWN_LAYERS = 20


def with_more(kept: Collection[str], found: Sensitivity, excess: float, margin: float) -> list[str] | None:
    """Returns a larger set, which should shrink the error `excess` times, and by `margin` beyond that.

    None if nothing would stay lowered.
    """
    errors = {name: error for name, error in found.errors.items() if name and error and not is_within(name, kept)}
    chosen = [name for name, error in errors.items() if error == math.inf]
    if not chosen:
        left = sum(errors.values())
        target = left * (margin / excess) ** 2 if excess < math.inf else left / 2

        def gain(name: str) -> float:
            inside = [one for one in found.work if is_within(one, [name]) and not is_within(one, [*kept, *chosen])]
            return _sum_within(errors.items(), name) / (
                sum(map(found.work.__getitem__, inside)) + OVERHEAD * found.total_work + 1
            )

        for name in sorted(errors, key=gain, reverse=True):
            if left > target and not is_within(name, chosen):
                chosen.append(name)
                left = sum(error for one, error in errors.items() if not is_within(one, chosen))
    names = {*kept, *chosen}
    outermost = sorted(name for name in names if not is_within(name, names - {name}))
    return outermost if chosen and (fp32_share(outermost, found) < 1 or not found.total_work) else None


def is_within(name: str, outer: Iterable[str]) -> bool:
    return any(name == one or name.startswith(f"{one}.") for one in outer)


def fp32_share(kept: Collection[str], found: Sensitivity) -> float:
    lowered = sum(work for name, work in found.work.items() if not is_within(name, kept))
    return 1 - lowered / found.total_work if found.total_work else 0


def layer_errors(found: Sensitivity) -> dict[str, float]:
    """Returns the largest shares of the error. If any layers overflow, they share all of it."""
    errors = {name: 1.0 for name, error in found.errors.items() if error == math.inf} or found.errors
    largest = sorted((name for name in errors if errors[name]), key=errors.__getitem__, reverse=True)[:SHOWN_LAYERS]
    return {name: round(errors[name] / sum(errors.values()), 3) for name in largest}


def _sum_within(pairs: Iterable[tuple[str, float]], outer: str) -> float:
    return sum(value for name, value in pairs if is_within(name, [outer]))
