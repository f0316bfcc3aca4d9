"""The sizes at which a model is exported and checked."""

import random
from collections.abc import Mapping, Sequence

from triton_builder.contract import Dim, Sizes, corners

SIZES_BETWEEN = 3


def sizes_to_check(dims: Mapping[str, Dim], profiles: Sequence[Mapping[str, Dim]], seed: int) -> list[Sizes]:
    """Min, opt and max come first: they are the ones recorded when not all fit."""
    chosen = [sizes for box in (dims, *profiles) for sizes in corners(box)]
    usual = chosen[1]
    for name, dim in dims.items():
        chosen += [usual | {name: dim.min}, usual | {name: dim.max}]
    rng = random.Random(seed)
    inner = {name: dim.sizes[1:-1] or dim.sizes for name, dim in dims.items()}
    drawn = {name: rng.sample(sizes, min(SIZES_BETWEEN, len(sizes))) for name, sizes in inner.items()}
    chosen += [{name: sizes[turn % len(sizes)] for name, sizes in drawn.items()} for turn in range(SIZES_BETWEEN)]
    return [sizes for index, sizes in enumerate(chosen) if sizes not in chosen[:index]]


def sizes_to_export(dims: Mapping[str, Dim]) -> Sizes:
    """Opt, except for 1: exporters take an axis of that size for a constant, and models take short cuts."""
    return {name: dim.sizes[1] if dim.opt == 1 < dim.max else dim.opt for name, dim in dims.items()}
