"""Tracks what each tensor of a run depends on: the inputs' values, their sizes, or random numbers."""

import re
from collections.abc import Iterator, Sequence
from enum import Flag, auto
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

SIZE_READERS = {"shape", "size", "numel", "nelement", "len"}
DRAWS = re.compile(r"rand(n|int|perm)?(_like)?|normal|uniform|bernoulli|multinomial")
SELECTIONS = re.compile(r"nonzero|argwhere|unique.*|masked_select|bincount|repeat_interleave|pack_padded.*|nms")
TAKES_SIZES = re.compile(r"getitem|arange|(new_)?(zeros|ones|full|empty)|narrow|split|topk|pad|repeat|view|reshape")
MAKES_ANOTHER = re.compile(r"(zeros|ones|full|empty)_like|new_(zeros|ones|full|empty|tensor)")
KEEPS_SHAPE = re.compile(r"setitem|index_(add|put|copy|fill)|(masked_)?scatter.*")  # that of the first argument


class Taint(Flag):
    DATA = auto()  # its values follow the inputs' values
    SIZE = auto()  # its values follow sizes
    NOISE = auto()  # its values are random
    SELECTED = auto()  # its shape follows the inputs' values, as that of x[mask] does
    COUNT = auto()  # its values follow such a shape


NONE = Taint(0)


class Taints:
    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def __getitem__(self, tensor: torch.Tensor) -> Taint:
        taint: Taint = self._known.get(tensor, NONE)
        return taint

    def __setitem__(self, tensor: torch.Tensor, taint: Taint) -> None:
        self._known[tensor] = taint

    def spread(
        self, name: str, args: Sequence[Any], given: Sequence[torch.Tensor], made: Sequence[torch.Tensor]
    ) -> Taint:
        """Passes the taint of an operator's arguments on to its results, and returns it."""
        taint = Taint.NOISE if DRAWS.fullmatch(name) else NONE
        for tensor in given if torch.jit.is_tracing() else _value_operands(name, given):
            taint |= self[tensor]
        if not taint:
            return taint
        if name in SIZE_READERS:
            taint = Taint.SIZE | (Taint.COUNT if Taint.SELECTED in taint else NONE)
        elif KEEPS_SHAPE.fullmatch(name):
            taint = taint & ~Taint.SELECTED | self[given[0]]
        elif self._selects(name, args, given):
            taint |= Taint.SELECTED
        for tensor in given[:1] if name == "setitem" else made:
            self[tensor] = taint if tensor.dim() else taint & ~Taint.SELECTED
            if name == "setitem" and tensor._base is not None:
                self[tensor._base] |= taint
        return taint

    def _selects(self, name: str, args: Sequence[Any], given: Sequence[torch.Tensor]) -> bool:
        others = given if name in ("arange", "zeros", "ones", "full", "empty") else given[1:]
        varying = [tensor for tensor in others if self[tensor] & (Taint.DATA | Taint.COUNT)]
        if name == "repeat_interleave":
            return bool(varying)
        if SELECTIONS.fullmatch(name) or (name == "where" and len(args) == 1):
            return any(Taint.DATA in self[tensor] for tensor in given)
        if name == "getitem" and any(tensor.dtype == torch.bool for tensor in varying):
            return True
        return bool(TAKES_SIZES.fullmatch(name)) and any(not tensor.dim() for tensor in varying)


def _value_operands(name: str, given: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Leaves out an operand that gives only its shape, dtype or device. In a trace, that shape is a value too."""
    if MAKES_ANOTHER.fullmatch(name):
        return given[1:]
    return given[:1] if name in ("to", "type_as", "expand_as", "view_as", "reshape_as") else given


def leaves(value: object, kind: Any) -> Iterator[Any]:
    """Yields the nested values of a type. It runs for every operation, and is several times faster than pytree."""
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple | list | dict):
            yield from leaves(item, kind)
        elif isinstance(item, slice):
            yield from leaves([item.start, item.stop], kind)
