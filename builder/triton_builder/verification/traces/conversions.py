"""Identifies the calls that turn a tensor into a Python value, so that two runs can name the same one."""

import itertools
import sys
import traceback
from collections import Counter
from typing import Any

import torch

from triton_builder.sources.eager.call import Call
from triton_builder.verification.traces.sites import MACHINERY

TESTS = {"bool", "is_nonzero", "equal", "allclose", "contains"}
CONVERSIONS = {*TESTS, "int", "float", "index", "len", "item", "tolist", "numpy", "array"}

Place = tuple[tuple[str, int, int], ...]  # the file, line and instruction of each call from the model's method inwards
Key = tuple[Place, int]  # and how often the run had been there before


def operator_name(func: Any) -> str:
    """Returns the name without its underscores. A property arrives as the __get__ of its descriptor."""
    return getattr(func.__self__ if getattr(func, "__name__", "") == "__get__" else func, "__name__", "").strip("_")


def is_conversion(name: str, result: object) -> bool:
    return name in CONVERSIONS and not isinstance(result, torch.Tensor)


class Keys:
    """Gives each conversion of one run its key."""

    def __init__(self) -> None:
        self._visits = Counter[Place]()

    def next(self) -> Key:
        stack = traceback.walk_stack(sys._getframe())
        inside = itertools.takewhile(lambda entry: entry[0].f_code is not Call.unchanged.__code__, stack)
        calls = ((frame.f_code.co_filename, line, frame.f_lasti) for frame, line in inside)
        place = tuple(call for call in calls if not call[0].startswith(MACHINERY))
        self._visits[place] += 1
        return place, self._visits[place] - 1
