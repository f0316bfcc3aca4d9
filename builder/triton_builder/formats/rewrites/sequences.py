"""Rewrites of operators that TensorRT lacks, and that can be avoided given what uses their result."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class ShortenedSorts:
    """Turns a long sort of which only the start is kept into topk. The sort is then dead, and the exporter drops it."""

    LONGEST = 3840  # that TensorRT sorts

    def __init__(self) -> None:
        self._sorted = WeakIdKeyDictionary()  # by result: its part of topk's, the input, the axis and the direction

    def rewrite(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in (torch.sort, Tensor.sort, torch.argsort, Tensor.argsort) and not kwargs.get("stable"):
            options = (
                {"dim": -1, "descending": False} | dict(zip(["dim", "descending"], args[1:], strict=False)) | kwargs
            )
            result = func(*args, **kwargs)
            for part, tensor in enumerate(result) if isinstance(result, tuple) else [(1, result)]:
                self._sorted[tensor] = part, args[0], options["dim"] % max(tensor.dim(), 1), options["descending"]
            return result
        if func is Tensor.__getitem__ and args[0] in self._sorted:
            part, scores, axis, descending = self._sorted[args[0]]
            if (count := self._kept(args[1], axis, scores.dim())) and scores.shape[axis] > self.LONGEST >= count:
                return scores.topk(count, axis, largest=descending)[part][args[1]]
        return None

    def _kept(self, index: object, axis: int, rank: int) -> int | None:
        parts: list[Any] = list(index) if isinstance(index, tuple) else [index]
        if parts and parts[0] is Ellipsis:
            parts[:1] = [slice(None)] * (rank - len(parts) + 1)
        if axis >= len(parts) or not all(isinstance(part, slice) for part in parts):
            return None
        kept = parts[axis]
        return kept.stop if kept.start is None and isinstance(kept.stop, int) and kept.stop > 0 else None


class WidenedBytes:
    """Rearranges uint8 pixels as floats on their way to a float, since TensorRT can only cast a uint8 tensor."""

    MOVES = re.compile(r"permute|transpose|movedim|flip|reshape|view|contiguous|(un)?squeeze|flatten|__getitem__")
    DIVISIONS = (Tensor.__truediv__, Tensor.div, torch.div)

    def __init__(self) -> None:
        self._wide = WeakIdKeyDictionary()  # by uint8 tensor: the same values as floats, and its version then

    def rewrite(self, func: Any, args: Any, kwargs: Any) -> Any:
        first, name = args[0], getattr(func, "__name__", "")
        converts = name in ("float", "half", "to", "type") or func in self.DIVISIONS
        if first.dtype != torch.uint8 or not (converts or self.MOVES.fullmatch(name)):
            return None
        wide, version = self._wide.get(first, (None, None))
        wide = wide if version == first._version else None  # else it was written to since
        result = func(*args, **kwargs)
        if not converts and result.dtype == torch.uint8 and result is not first:
            self._wide[result] = func(first.float() if wide is None else wide, *args[1:], **kwargs), result._version
        if wide is not None and converts and isinstance(result, Tensor) and result.is_floating_point():
            return func(wide, *args[1:], **kwargs).clone()
        return result
