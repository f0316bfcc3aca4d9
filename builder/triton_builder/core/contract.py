"""A model's signature in named dims. Export axes, profiles, configs and checks all derive from it."""

import re
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict

BATCH = "batch"

DType = Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "string"]
ExportFormatName = Literal["torchscript", "onnx", "tensorrt", "aoti"]
FormatName = Literal[ExportFormatName, "python"]
Precision = Literal["fp32", "fp16", "bf16", "int8"]
Sizes = dict[str, int]
Profile = dict[str, list[list[int]]]  # a TensorRT profile: the min, opt and max shapes of each input


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Dim(Frozen):
    min: int
    opt: int
    max: int
    step: int = 1

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.step)


class Tensor(Frozen):
    name: str
    dtype: DType
    shape: tuple[int | str, ...]  # a name marks an axis that varies

    @property
    def served_shape(self) -> tuple[int | str, ...]:
        """Triton has no rank 0, so a scalar crosses the boundary as [1]."""
        return self.shape or (1,)

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {index: axis for index, axis in enumerate(self.shape) if isinstance(axis, str)}


class Contract(Frozen):
    dims: dict[str, Dim]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs


def corners(dims: Mapping[str, Dim]) -> tuple[Sizes, Sizes, Sizes]:
    """Returns three sets of sizes: every dim at its min, at its opt and at its max."""
    return (
        {name: dim.min for name, dim in dims.items()},
        {name: dim.opt for name, dim in dims.items()},
        {name: dim.max for name, dim in dims.items()},
    )


def item_size(dtype: str) -> int:
    """Returns the size of one element in bytes. A bool and a string count as one byte."""
    return int(re.sub(r"\D", "", dtype) or 8) // 8


def triton_type(dtype: str) -> str:
    return f"TYPE_{dtype.upper().replace('FLOAT', 'FP')}"


def describe(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "its fixed shape"
