"""Compares what a task has found and written as JSON: entities, detections or segments."""

from typing import Any


def first_difference(have: Any, want: Any, limit: float, place: str = "") -> str | None:
    """Says where two values differ. A score may be off by `limit`, and a box by that share and a pixel more."""
    if isinstance(want, dict) and isinstance(have, dict) and have.keys() == want.keys():
        pairs = [(f"{place}.{key}", have[key], want[key]) for key in want]
        if place.endswith(".box"):
            slack = 1 + limit * max(1, *map(abs, want.values()))
            return next((_said(*pair) for pair in pairs if abs(pair[1] - pair[2]) > slack), None)
    elif isinstance(want, list) and isinstance(have, list) and len(have) == len(want):
        pairs = [(f"{place}[{index}]", *pair) for index, pair in enumerate(zip(have, want, strict=True))]
    elif place.endswith(".score"):
        return None if abs(have - want) <= limit else _said(place, have, want)
    else:
        return None if have == want else _said(place, have, want)
    differences = (first_difference(got, wanted, limit, inner) for inner, got, wanted in pairs)
    return next(filter(None, differences), None)


def _said(place: str, have: Any, want: Any) -> str:
    return f"has {have!r:.200}{f' at {place}' if place else ''}, not {want!r:.200}"
