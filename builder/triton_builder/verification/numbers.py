"""Collects the numbers that a running function could compare a value with."""

import itertools
from collections.abc import Iterator
from types import FrameType

MOST = 12


def numbers_at_hand(frame: FrameType) -> list[float]:
    """Returns the numbers in a frame's literals, and in the globals and attributes of `self` that it names."""
    code, attributes = frame.f_code, getattr(frame.f_locals.get("self"), "__dict__", {})
    named = [scope[name] for name in code.co_names for scope in (attributes, frame.f_globals) if name in scope]
    found = (number for value in (*code.co_consts, *named) for number in _numbers(value))
    return list(dict.fromkeys(found))[:MOST]


def _numbers(value: object) -> Iterator[float]:
    items = itertools.islice(value, MOST) if isinstance(value, tuple | list | set | frozenset | dict) else [value]
    return (item for item in items if isinstance(item, int | float) and abs(item) < 2**63)
