"""Compares what a task has found and written as JSON: entities, detections or segments."""

from typing import Any


def first_difference(have: Any, want: Any, limit: float, place: str = "") -> str | None:
    """Says where two values differ. A score may be off by `limit`."""
    if isinstance(want, dict) and isinstance(have, dict) and have.keys() == want.keys():
        if place.endswith(".box"):
            return _box_difference(have, want, limit, place)
        pairs = [(f"{place}.{key}", have[key], want[key]) for key in want]
    elif isinstance(want, list) and isinstance(have, list) and len(have) == len(want):
        pairs = [(f"{place}[{index}]", *pair) for index, pair in enumerate(zip(have, want, strict=True))]
    elif place.endswith(".score"):
        return None if abs(have - want) <= limit else _said(place, have, want)
    else:
        return None if have == want else _said(place, have, want)
    differences = (first_difference(got, wanted, limit, inner) for inner, got, wanted in pairs)
    return next(filter(None, differences), None)


def _box_difference(have: dict[str, int], want: dict[str, int], limit: float, place: str) -> str | None:
    """A side may be off by `limit` times the largest coordinate, and by a pixel more, since it is rounded."""
    slack = 1 + limit * max(1, *map(abs, want.values()))
    for side in want:
        if abs(have[side] - want[side]) > slack:
            return _said(f"{place}.{side}", have[side], want[side])
    return None


def _said(place: str, have: Any, want: Any) -> str:
    return f"has {have!r:.200}{f' at {place}' if place else ''}, not {want!r:.200}"
