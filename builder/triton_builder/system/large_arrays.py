"""Keeps large arrays in files and walks them in pieces, so that the checks need little more memory than the model."""

import math
import mmap
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from triton_builder.core.cases import Array

LARGE_BYTES = 2**24
PIECE = 2**20  # elements

_folder: ContextVar[Path | None] = ContextVar("folder", default=None)
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


@contextmanager
def spilling_into(folder: Path) -> Iterator[None]:
    """Names the folder for the files. The system's temporary folder is often in memory itself."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def stored_copy(array: Array) -> Array:
    """Returns a copy. A large one is read-only, and mapped from a file that goes when it does."""
    if array.nbytes < LARGE_BYTES or array.dtype.kind == "O" or _folder.get() is None:
        return array.copy()
    with tempfile.TemporaryFile(dir=_folder.get()) as file:
        file.writelines(piece.data for (piece,) in pieces(array))
        file.flush()
        _mappings.add(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return np.frombuffer(mapping, array.dtype).reshape(array.shape)


def writable_copy(array: Array) -> Array:
    copy = np.empty(array.shape, array.dtype)
    for target, source in pieces(copy, array):
        target[:] = source
    return copy


def pieces(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Yields flat slices of arrays of one size. Those of a contiguous array are views."""
    flat = [np.ascontiguousarray(array).reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, PIECE):
        yield tuple(array[start : start + PIECE] for array in flat)
        if flat[0].size > PIECE:
            release_pages()


def blocks(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Yields indices that cut an array of this shape into pieces which keep all its axes."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= PIECE)
    step = PIECE // max(math.prod(shape[axis + 1 :]), 1)
    trailing = [slice(None)] * (len(shape) - axis - 1)
    for leading in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*(slice(index, index + 1) for index in leading), slice(start, start + step), *trailing)


def has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and any(np.isnan(piece).any() for (piece,) in pieces(array))


def release_pages() -> None:
    """Takes the stored arrays out of this process's memory, until they are read again."""
    for mapping in _mappings:
        mapping.madvise(mmap.MADV_DONTNEED)
