"""Estimates the memory of a run at the largest sizes from small runs, to refuse one that cannot fit."""

import bisect
import functools
import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from triton_builder.core.cases import Array
from triton_builder.core.contract import BATCH, Sizes, corners, describe
from triton_builder.core.errors import InputError, MachineError
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.reference import ModelReference
from triton_builder.system.memory import available_memory
from triton_builder.verification.cases.special_values import small_sizes
from triton_builder.verification.traces.observer import observe

OVERHEAD = 1.3  # of the checks, over one run
HIGHEST_POWER = 4  # attention over the pixels of a square grows so with its side
LARGEST_PROBE = 2**27  # bytes


@dataclass(frozen=True)
class _Growth:
    """The bytes of each operation at some sizes, and at a larger size of each dim."""

    sizes: Sizes
    base: Array
    larger: dict[str, tuple[int, Array]]

    def bytes_at(self, sizes: Sizes) -> float:
        """Returns the bytes of the largest operation. Each grows with a whole power of a linear function of a dim."""
        total = self.base
        for dim, (size, grown) in self.larger.items():
            start = self.sizes[dim]
            ratio = np.maximum(grown / self.base, 1)
            # A constant term makes the measured power fall a little short of the true one.
            power = np.clip(np.floor(np.log(ratio) / math.log(size / start) + 0.2), 1, HIGHEST_POWER)
            slope = (ratio ** (1 / power) - 1) / (size - start)
            total = total * np.maximum(1 + slope * (sizes[dim] - start), 0) ** power
        return float(total.max())


def require_memory(reference: ModelReference) -> None:
    """Raises MachineError if one operation's tensors alone would not fit. A run that passes may still need more."""
    largest, sizes = reference.nearest(corners(reference.dims)[2]), reference.nearest(small_sizes(reference.dims))
    free = torch.cuda.mem_get_info()[0] if reference.device == "cuda" else available_memory()
    with suppress(InputError):  # the cases report where the model fails
        while sizes != largest:
            base = _working_sets(reference, sizes)
            factors = ((largest[dim] / size) ** (1 if dim == BATCH else HIGHEST_POWER) for dim, size in sizes.items())
            if base.max() * math.prod(factors) * OVERHEAD <= free:
                return
            growth = _growth(reference, sizes, base)
            if growth.bytes_at(largest) * OVERHEAD <= free:
                return
            # Small sizes mislead where a window or a padding is nearly as large, so a refusal needs larger runs.
            doubled = reference.nearest(sizes | {dim: size for dim, (size, _) in growth.larger.items() if dim != BATCH})
            if doubled == sizes or growth.bytes_at(doubled) > LARGEST_PROBE:
                raise _refusal(reference, growth, largest, free)
            sizes = doubled


def _working_sets(reference: ModelReference, sizes: Sizes) -> Array:
    inputs = reference.inputs_at(sizes)
    with reported_as(InputError, "it fails"):
        seen = observe(reference.call, inputs, reference.device)
    boundary = sum(array.nbytes for array in (*inputs.values(), *seen.outputs.values()))
    return np.array([max(size, 1) for size in (boundary, *seen.working_sets)], float)


def _growth(reference: ModelReference, sizes: Sizes, base: Array) -> _Growth:
    runs = {}
    for name, dim in reference.dims.items():
        size = min(sizes[name] + dim.step * math.ceil(sizes[name] / dim.step), dim.max)
        if size > sizes[name] and reference.nearest(larger := sizes | {name: size}) == larger:
            runs[name] = size, _working_sets(reference, larger)
    if any(len(grown) != len(base) for _, grown in runs.values()):  # a loop over a dim: operations cannot be paired
        return _Growth(sizes, base.max(), {name: (size, grown.max()) for name, (size, grown) in runs.items()})
    return _Growth(sizes, base, runs)


def _refusal(reference: ModelReference, growth: _Growth, largest: Sizes, free: float) -> MachineError:
    def needs(dim: str, size: int) -> float:
        return growth.bytes_at(largest | {dim: size}) * OVERHEAD

    dims, ways = reference.dims, []
    for name, dim in dims.items():
        fitting = bisect.bisect(dim.sizes, free, key=functools.partial(needs, name))
        if fitting:
            ways.append(f"{name}.max to {dim.sizes[fitting - 1]}")
    lower = " or ".join(ways) or f"the max of several of {', '.join(dims)}"
    return MachineError(
        f"checking it at {describe(largest)} needs at least {growth.bytes_at(largest) * OVERHEAD / 1e9:.1f} GB, "
        f"and {free / 1e9:.1f} GB of {'GPU ' if reference.device == 'cuda' else ''}memory are free",
        f"Lower {lower}{' or less' if ways else ''}, or build on a larger machine.",
    )
