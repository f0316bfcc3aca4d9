"""A model's signature in named dims. Export axes, profiles, configs and checks all derive from it."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict

from triton_builder.core.axes import Axis, dims_in, is_known, size_of, solve

BATCH = "batch"

DType = Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "string"]
ExportFormatName = Literal["torchscript", "onnx", "tensorrt", "aoti"]
FormatName = Literal[ExportFormatName, "python"]
Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
Sizes = dict[str, int]
Profile = dict[str, list[list[int]]]  # a TensorRT profile: the min, opt and max shapes of each input


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Dim(Frozen):
    min: int
    opt: int
    max: int
    step: int = 1
    budget: int | None = None  # the most rows times this size that a check or a task puts into one batch

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.step)


class Tensor(Frozen):
    name: str
    dtype: DType | Literal["uint16", "uint32", "uint64"]
    shape: tuple[Axis, ...]  # text marks an axis that varies
    optional: bool = False  # an input that a request may lack, or an output that only accompanies the answer
    default: bool | int | float | str | None = (
        None  # the number, or the axis whose size, fills an optional input that a request lacks
    )
    holds_json: bool = False
    width_varies: bool = False  # a request may ask for another length of its last axis

    @property
    def served_shape(self) -> tuple[Axis, ...]:
        """Triton has no rank 0, so a scalar crosses the boundary as [1]."""
        return self.shape or (1,)

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {index: axis for index, axis in enumerate(self.shape) if isinstance(axis, str)}


class Contract(Frozen):
    dims: dict[str, Dim]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    state: dict[str, str] = {}  # by input: the output that the server feeds it with in a sequence's next request

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @property
    def json_outputs(self) -> list[str]:
        return [tensor.name for tensor in self.outputs if tensor.holds_json]

    @property
    def growing(self) -> list[str]:
        """The dims along which its state grows."""
        axes = (axis for tensor in self.inputs if tensor.name in self.state for axis in tensor.shape)
        return list(dict.fromkeys(dim for axis in axes for dim in dims_in(axis) if dim != BATCH))

    @property
    def for_clients(self) -> "Contract":
        """The contract without its state, which stays in the server. A request of a sequence has one row."""
        if not self.state:
            return self
        one_row = {BATCH: Dim(min=1, opt=1, max=1)} if BATCH in self.dims else {}
        return Contract(
            dims={name: dim for name, dim in self.dims.items() if name not in self.growing} | one_row,
            inputs=tuple(tensor for tensor in self.inputs if tensor.name not in self.state),
            outputs=tuple(tensor for tensor in self.outputs if tensor.name not in self.state.values()),
        )

    def most_elements(self, tensor: Tensor) -> int:
        """Returns a tensor's number of elements at the largest sizes. An axis that follows no dim counts as 1."""
        largest = fullest(self.dims)
        return math.prod(size_of(axis, largest) for axis in tensor.shape if is_known(axis, largest))


def sizes_for(lengths: Iterable[tuple[Axis, int]], dims: Mapping[str, Dim]) -> Sizes:
    """Returns the sizes that give these axes these lengths, if any do."""
    return solve(lengths, {name: dim.sizes for name, dim in dims.items()})


def corners(dims: Mapping[str, Dim]) -> tuple[Sizes, Sizes, Sizes]:
    """Returns three sets of sizes: every dim at its min, at its opt and at its max."""
    return (
        {name: dim.min for name, dim in dims.items()},
        {name: dim.opt for name, dim in dims.items()},
        {name: dim.max for name, dim in dims.items()},
    )


def within_budget(sizes: Sizes, dims: Mapping[str, Dim]) -> Sizes:
    """Returns the sizes with as many of their rows as the dims' budgets allow."""
    if BATCH not in sizes or BATCH not in dims:
        return sizes
    allowed = [dim.budget // sizes[name] for name, dim in dims.items() if dim.budget and sizes.get(name)]
    rows = min([sizes[BATCH], *allowed])
    batch = dims[BATCH]
    return sizes | {BATCH: max(rows - (rows - batch.min) % batch.step, batch.min)} if rows < sizes[BATCH] else sizes


def fullest(dims: Mapping[str, Dim]) -> Sizes:
    """Returns every dim at its max, except for a batch that a budget limits."""
    return within_budget(corners(dims)[2], dims)


def item_size(dtype: str) -> int:
    """Returns the size of one element in bytes. A bool and a string count as one byte."""
    return int(re.sub(r"\D", "", dtype) or 8) // 8


def triton_type(dtype: str) -> str:
    return f"TYPE_{dtype.upper().replace('FLOAT', 'FP')}"


def describe(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "its fixed shape"
