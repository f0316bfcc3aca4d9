"""Completes, pads and cuts a request's tensors. It runs inside Triton, so it imports only NumPy and `axes`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from triton_builder.core.axes import Axis, dims_in, is_known, shape_at, size_of, value_at

Arrays = dict[str, npt.NDArray[Any]]
Sizes = dict[str, int]

BATCH = "batch"


class Misfit(Exception):
    """A request is outside the contract."""


@dataclass(frozen=True)
class Signature:
    shapes: dict[str, list[Axis]]  # of inputs and outputs
    dtypes: dict[str, str]  # of inputs
    dims: dict[str, dict[str, Any]]  # the min, max, step and budget of each
    defaults: dict[str, float | str]  # by optional input
    pad_values: dict[str, float]  # by input
    padded_dims: list[str]
    length_ranges: dict[str, list[float | str]]  # of the inputs that count along a padded dim, such as lengths

    def sizes_of(self, inputs: Arrays) -> Sizes:
        """Returns each dim's size. Raises Misfit, before padding can hide a shape that the model would refuse."""
        if missing := [name for name in self.dtypes if name not in inputs and name not in self.defaults]:
            raise Misfit(f"the input '{missing[0]}' is required")
        lengths = [
            (name, axis, length)
            for name, array in inputs.items()
            for axis, length in zip(self.shapes[name], array.shape, strict=True)
        ]
        sizes: Sizes = {}
        for _, axis, length in lengths:
            if axis in self.dims:
                sizes.setdefault(str(axis), length)
        for dim, size in sizes.items():
            self._require_within(dim, size)
        for name, axis, length in lengths:
            if is_known(axis, sizes) and length != size_of(axis, sizes):
                expected = size_of(axis, sizes)
                raise Misfit(f"'{name}' has {length} along {axis}, where the request's other axes make it {expected}")
        return sizes

    def _require_within(self, dim: str, size: int) -> None:
        low, high, step = (self.dims[dim][key] for key in ("min", "max", "step"))
        if size not in range(low, high + 1, step):
            steps = f" in steps of {step}" if step > 1 else ""
            raise Misfit(f"{dim} is {size}, and must be from {low} to {high}{steps}")

    def completed(self, inputs: Arrays, sizes: Sizes) -> Arrays:
        missing = {name: value for name, value in self.defaults.items() if name not in inputs}
        return inputs | {
            name: np.full(shape_at(self.shapes[name], sizes), value_at(value, sizes), self.dtypes[name])
            for name, value in missing.items()
        }

    def can_pad(self, inputs: Arrays, sizes: Sizes) -> bool:
        """False if a length or a position is outside its range, since it could then reach into the padding."""
        return all(
            ((value_at(low, sizes) <= inputs[name]) & (inputs[name] <= value_at(high, sizes))).all()
            for name, (low, high) in self.length_ranges.items()
        )

    def padded(self, inputs: Arrays, sizes: Sizes) -> Arrays:
        """Returns the inputs, lengthened at their ends to these sizes."""
        padded = {}
        for name, array in inputs.items():
            gaps = [(0, want - have) for want, have in zip(self._shape(name, array, sizes), array.shape, strict=True)]
            padded[name] = np.pad(array, gaps, constant_values=self.pad_values[name])
        return padded

    def cut(self, outputs: Arrays, sizes: Sizes) -> Arrays:
        """Returns the part of the outputs that belongs to a request of these sizes."""
        return {name: array[tuple(map(slice, self._shape(name, array, sizes)))] for name, array in outputs.items()}

    def _shape(self, name: str, array: npt.NDArray[Any], sizes: Sizes) -> list[int]:
        """Returns the array's shape, with the axes that follow a padded dim at these sizes."""
        axes = zip(self.shapes[name], array.shape, strict=True)
        return [size_of(axis, sizes) if self.is_padded(axis) else length for axis, length in axes]

    def is_padded(self, axis: Axis) -> bool:
        return any(dim in self.padded_dims for dim in dims_in(axis))

    def merge_key(self, inputs: Arrays) -> tuple[int, ...]:
        """Returns the lengths that requests must share to merge."""
        return tuple(
            length
            for name, array in sorted(inputs.items())
            for axis, length in zip(self.shapes[name][1:], array.shape[1:], strict=True)
            if not self.is_padded(axis)
        )

    def merged_sizes(self, request_sizes: Sequence[Sizes]) -> Sizes:
        longest = {dim: max(sizes[dim] for sizes in request_sizes) for dim in self.padded_dims}
        return request_sizes[0] | longest | {BATCH: sum(sizes[BATCH] for sizes in request_sizes)}

    def is_worth_merging(self, request_sizes: Sequence[Sizes]) -> bool:
        """Whether the batch stays within the dims' budgets, and at least half of it is not padding."""
        merged = self.merged_sizes(request_sizes)
        budgets = {dim: self.dims[dim]["budget"] or math.inf for dim in merged}
        if any(merged[BATCH] * merged[dim] > budget for dim, budget in budgets.items()):
            return False
        return self._volume(merged) <= 2 * sum(map(self._volume, request_sizes))

    def _volume(self, sizes: Mapping[str, int]) -> int:
        return math.prod(sizes[dim] for dim in (BATCH, *self.padded_dims))
