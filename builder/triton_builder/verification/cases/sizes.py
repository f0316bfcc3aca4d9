"""Chooses the sizes at which a model is exported and checked."""

import itertools
import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence

from triton_builder.core.contract import Dim, Sizes, corners

SEEDED = 3
SWEPT_PER_DIM = 256
SEARCH_WIDTH = 200


def sizes_to_check(
    dims: Mapping[str, Dim], profiles: Sequence[Mapping[str, Dim]], seed: int, fixed: Collection[int] = ()
) -> Iterator[tuple[str, Sizes]]:
    """Yields the sizes to check, each with its reason; some repeat.

    Min, opt and max come first, since they are the ones recorded when not all fit.
    """
    yield from (("corner", sizes) for box in (dims, *profiles) for sizes in corners(box))
    usual = corners(dims)[1]
    for name, dim in dims.items():
        yield "end", usual | {name: dim.min}
        yield "end", usual | {name: dim.max}
    yield "prime", _unlike_any_other(dims, fixed)
    # One from each third of every dim, paired at random.
    rng = random.Random(seed)
    drawn = {
        name: [rng.choice(_third(dim.sizes, turn)) for turn in rng.sample(range(SEEDED), SEEDED)]
        for name, dim in dims.items()
    }
    yield from (("seeded", {name: sizes[turn] for name, sizes in drawn.items()}) for turn in range(SEEDED))


def sizes_to_sweep(dims: Mapping[str, Dim], seed: int) -> Iterator[Sizes]:
    """Returns further sizes to check while the budget lasts. A small model gets every size of every dim."""
    rng, smallest = random.Random(seed), corners(dims)[0]
    lines = [
        [smallest | {name: size} for size in rng.sample(dim.sizes, min(SWEPT_PER_DIM, len(dim.sizes)))]
        for name, dim in dims.items()
    ]
    lines.append([{name: rng.choice(dim.sizes) for name, dim in dims.items()} for _ in range(16)])
    return (sizes for turn in itertools.zip_longest(*lines) for sizes in turn if sizes is not None)


def sizes_to_export(dims: Mapping[str, Dim]) -> Sizes:
    """Returns each dim's opt, avoiding 0 and 1, which exporters take for constants and models special-case."""
    return {
        name: dim.opt if dim.opt > 1 else next((size for size in dim.sizes if size > 1), dim.max)
        for name, dim in dims.items()
    }


def sizes_around(dim: Dim, point: float, reach: int = 1) -> list[int]:
    """Returns the dim's sizes at a point and on both sides of it."""
    index = round((point - dim.min) / dim.step)
    return [dim.sizes[near] for near in range(index - reach, index + reach + 1) if 0 <= near < len(dim.sizes)]


def _third(sizes: range, turn: int) -> range:
    inner = sizes[1:-1] or sizes
    return inner[len(inner) * turn // SEEDED : len(inner) * (turn + 1) // SEEDED] or inner


def _unlike_any_other(dims: Mapping[str, Dim], fixed: Collection[int]) -> Sizes:
    """Picks sizes that are prime or at least odd, and equal to no other axis.

    This exposes code that assumes divisibility or mixes up axes.
    """
    chosen: Sizes = {}
    for name, dim in dims.items():
        taken = {*fixed, *chosen.values(), *(other.opt for other in dims.values()), 1}
        ranked = [
            (size in taken, not _is_prime(size), size % 2 == 0, abs(size - dim.opt), size)
            for size in sizes_around(dim, dim.opt, SEARCH_WIDTH)
        ]
        chosen[name] = min(ranked)[-1]
    return chosen


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))
