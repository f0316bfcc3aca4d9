"""Checks that a plan's profiles cover the model's dims."""

import itertools
import math

from triton_builder.core.contract import Dim, Sizes, describe
from triton_builder.core.errors import suggest

MOST_PROFILE_CELLS = 100_000


def require_cover(dims: dict[str, Dim], profiles: list[dict[str, Dim]]) -> None:
    for profile in profiles:
        for name, part in profile.items():
            if name not in dims:
                raise ValueError(f"no input uses '{name}'; {suggest(name, dims)}")
            if part.step != dims[name].step or part.min not in dims[name].sizes or part.max > dims[name].max:
                raise ValueError(f"{name} from {part.min} to {part.max} is not a part of the model's sizes")
    if gap := _uncovered(dims, profiles):
        raise ValueError(f"no profile covers {describe(gap)}, so Triton would refuse such a request")


def _uncovered(dims: dict[str, Dim], profiles: list[dict[str, Dim]]) -> Sizes | None:
    # Along each dim, a gap starts at the very beginning or right after a profile's end.
    starts = [
        sorted({dim.min} | {part[name].max + dim.step for part in profiles if part[name].max < dim.max})
        for name, dim in dims.items()
    ]
    if math.prod(map(len, starts)) > MOST_PROFILE_CELLS:
        raise ValueError(f"they cut the dims into more than {MOST_PROFILE_CELLS} parts")
    for point in itertools.product(*starts):
        sizes = dict(zip(dims, point, strict=True))
        if not any(all(size in part[name].sizes for name, size in sizes.items()) for part in profiles):
            return sizes
    return None
