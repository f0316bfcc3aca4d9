"""Groups a checkpoint's keys by prefix for display."""

import collections
import math
from collections.abc import Iterator, Mapping

from triton_builder.core.contract import Frozen
from triton_builder.sources.checkpoints.contents import Stored
from triton_builder.sources.checkpoints.keys import TRAINING_STATE

MOST_BRANCHES = 8


class Group(Frozen):
    prefix: str
    tensors: int
    elements: int
    dtypes: list[str]
    ema: bool


def groups_of(tensors: Mapping[str, Stored], ema: list[str]) -> list[Group]:
    return [
        Group(
            prefix=prefix,
            tensors=len(keys),
            elements=sum(math.prod(tensors[key].shape) for key in keys),
            dtypes=sorted({tensors[key].dtype for key in keys}),
            ema=prefix.startswith(tuple(ema)),
        )
        for prefix, keys in _split("", list(tensors), ema, levels=2)
    ]


def _split(prefix: str, keys: list[str], ema: list[str], levels: int) -> Iterator[tuple[str, list[str]]]:
    """Groups keys by prefix, down to `levels` branch points, and deeper where that separates an EMA."""
    branches = collections.defaultdict(list)
    for key in keys:
        part, dot, _ = key.removeprefix(prefix).partition(".")
        branches[prefix + part + dot if dot else prefix].append(key)
    holds_ema = any(other.startswith(prefix) and other != prefix for other in ema)
    is_whole = prefix in ema or TRAINING_STATE.match(prefix) or not levels or len(branches) > MOST_BRANCHES
    if not keys or list(branches) == [prefix] or (is_whole and not holds_ema):
        yield prefix, keys
        return
    for branch, inside in branches.items():
        if branch == prefix:
            yield prefix, inside
        else:
            yield from _split(branch, inside, ema, max(levels - (len(branches) > 1), 0))
