"""The keys of builder.yaml. The JSON Schema for editors is generated from these classes."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from triton_builder.contract import Dim, DType, Format, Precision
from triton_builder.hardware import Target
from triton_builder.releases import DEFAULT_RELEASE, find_release

DEFAULT_TOLERANCE = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 2e-2, "bf16": 5e-2}


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}, got {text!r}")
        return text

    return AfterValidator(check)


def _shorthand(short: type, long: Any, *keys: str) -> BeforeValidator:
    """Let a bare value stand for a mapping that gives it to `keys`."""
    return BeforeValidator(
        lambda value: dict.fromkeys(keys, value) if isinstance(value, short) else value,
        json_schema_input_type=short | long,
    )


def _release_tag(value: object) -> str:
    # YAML reads an unquoted 25.10 as the number 25.1.
    return find_release(f"{value:.2f}" if isinstance(value, float) else str(value)).tag


def _checked_config(fields: dict[str, Any]) -> dict[str, Any]:
    from triton_builder.spec.passthrough import parse_passthrough  # protobuf is slow to import

    parse_passthrough(fields)
    return fields


Identifier = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]{0,127}", "letters, digits and '_', not led by a digit")]
ModelName = Annotated[
    str, _matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", "letters and digits, then also '_', '.', '-'")
]
Count = Annotated[int, Field(strict=True, gt=0, lt=2**31)]
Tolerance = Annotated[FiniteFloat, Field(gt=0, lt=1)]
Passthrough = Annotated[dict[str, Any], AfterValidator(_checked_config)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class DimRange(Section):
    """The sizes min, min + step, ... max. In a model or a profile, keys that are left out are inherited."""

    min: Count | None = Field(None, description="Smallest size. Default: 1.")
    opt: Count | None = Field(None, description="Usual size, for TensorRT and warm-up. Default: the middle.")
    max: Count | None = Field(None, description="Largest size.")
    step: Count | None = Field(None, description="Distance between sizes. Default: 1.")

    def resolve(self, base: Dim | None = None) -> Dim:
        low = self.min or (base.min if base else 1)
        high = self.max or (base.max if base else None)
        step = self.step or (base.step if base else 1)
        if high is None:
            raise ValueError("max is missing")
        if high < low:
            raise ValueError(f"max {high} is below min {low}")
        sizes = range(low, high + 1, step)
        usual = min(max(base.opt, low), high) if base else (low + high) // 2
        opt = self.opt or sizes[(usual - low) // step]
        for key, size in (("max", high), ("opt", opt)):
            if size not in sizes:
                steps = f" in steps of {step}" * (step > 1)
                raise ValueError(f"{key} {size} is not among the sizes from {low} to {high}{steps}; set {key} to one")
        return Dim(min=low, opt=opt, max=high, step=step)


Dims = dict[Identifier, Annotated[DimRange, _shorthand(int, DimRange, "min", "opt", "max")]]


class Source(Section):
    """A PyTorch module and its weights."""

    factory: Annotated[str, _matching(r".+:[\w.]+", "FILE.py:NAME or package.module:NAME")] = Field(
        description="FILE.py:NAME or package.module:NAME of a class or function that returns the module."
    )
    args: dict[str, Any] = Field({}, description="Keyword arguments of the factory.")
    checkpoint: str | None = Field(None, description="A .safetensors or .pt file. Omit if the factory loads weights.")
    depends_on: list[str] = Field([], description="Further files and folders whose change must cause a rebuild.")

    @property
    def factory_file(self) -> str | None:
        location = self.factory.rpartition(":")[0]
        return location if location.endswith(".py") else None


class Input(Section):
    """One input tensor: a dtype and a shape, or a link to another model's output."""

    dtype: DType | None = None
    shape: list[Count | Identifier] | None = Field(None, description="Fixed sizes and names of dims.")
    range: tuple[int | FiniteFloat, int | FiniteFloat] | None = Field(
        None, description="Lowest and highest example value. Default: standard normal floats; 0 and 1 for integers."
    )
    from_: Annotated[str, _matching(r".+\.\w+", "MODEL.OUTPUT")] | None = Field(
        None, alias="from", description="MODEL.OUTPUT that supplies this input's examples and shapes."
    )

    @property
    def link(self) -> tuple[str, str] | None:
        if self.from_ is None:
            return None
        model, _, output = self.from_.rpartition(".")
        return model, output

    @field_validator("shape", mode="before")
    @classmethod
    def _has_no_wildcard(cls, shape: object) -> object:
        if isinstance(shape, list) and (-1 in shape or None in shape):
            raise ValueError("give an axis that varies a name, such as batch, and its sizes under 'dims'")
        return shape

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.from_:
            if (self.dtype, self.shape, self.range) != (None, None, None):
                raise ValueError("'from' supplies dtype, shape and range; remove them")
        elif self.dtype is None or self.shape is None:
            raise ValueError("give 'dtype' and 'shape', or 'from'")
        elif self.range:
            _check_range(self.dtype, *self.range)
        return self


def _check_range(dtype: str, low: float, high: float) -> None:
    if low > high:
        raise ValueError(f"range [{low}, {high}] runs backwards")
    if dtype.startswith("float"):
        return
    bits = 1 if dtype == "bool" else int(dtype.partition("int")[2])
    least = -(2 ** (bits - 1)) if dtype.startswith("int") else 0
    if not (isinstance(low, int) and isinstance(high, int) and least <= low and high < least + 2**bits):
        raise ValueError(f"range [{low}, {high}] does not fit {dtype}")


class Batching(Section):
    """How Triton batches requests."""

    enabled: bool = Field(True, description="False gives max_batch_size 0, and makes batch an ordinary axis.")
    dynamic: bool = Field(True, description="Whether the server merges requests into batches.")
    max_queue_delay_us: NonNegativeInt = Field(100, lt=2**63, description="How long a request may wait for others.")
    preferred_sizes: list[Count] = Field([], description="Batch sizes that the server tries to form.")


class Instances(Section):
    """The copies of a model that Triton runs."""

    count: Count = Field(1, description="Copies per GPU, or on the CPU.")
    kind: Literal["auto", "cpu", "gpu"] = Field("auto", description="auto takes the server's GPUs, if it has any.")
    gpus: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], description="GPU indices. Default: all.")


class TensorRT(Section):
    """Settings of the TensorRT builder."""

    workspace: ByteSize | None = Field(None, description="Limit on scratch memory, such as 4GiB.")
    timing_cache: bool = Field(True, description="Reuse the kernel timings of earlier builds on this GPU.")
    version_compatible: bool = Field(False, description="Let newer TensorRT runtimes load the plan.")
    hardware_compatibility: Literal["none", "same_compute_capability", "ampere_plus"] = Field(
        "none", description="Which other GPUs may load the plan."
    )


class Model(Section):
    """One Triton model."""

    source: str = Field(description="The source that holds the module.")
    module: Annotated[str, _matching(r"\w+(\(\))?(\.\w+(\(\))?)*", "a path such as a.b or encoder_jit()")] | None = (
        Field(None, description="Attribute path or call, such as encoder or encoder_jit(). Default: the whole module.")
    )
    method: Identifier = Field("forward", description="The method to export.")
    format: Format
    precision: Precision = Field("fp32", description="What the model computes in. Inputs and outputs keep their dtype.")
    inputs: dict[Identifier, Input] = Field(min_length=1, description="Bound to parameters by name, else by order.")
    constants: dict[str, Any] = Field({}, description="Keyword arguments that are fixed at export.")
    outputs: list[Identifier] | dict[Identifier, NonNegativeInt | str] | None = Field(
        None, description="Names for the outputs, or a mapping from name to index or key that selects some."
    )
    dims: Dims = Field({}, description="This model's own dims, and changes to the shared ones.")
    tolerance: Tolerance | None = Field(None, description="Largest error, relative to an output's scale.")
    opset: int = Field(18, ge=9, description="ONNX opset, for the onnx and tensorrt formats.")
    external_data: bool = Field(False, description="Keep ONNX weights in a file of their own, even if they are small.")
    tf32: bool = Field(False, description="Let TensorRT compute fp32 in TF32.")
    profiles: list[Dims] = Field([], description="TensorRT profiles, each a part of the dims. Default: one for all.")
    tensorrt: TensorRT = Field(default_factory=TensorRT)
    version: Count = Field(1, description="Triton's model version.")
    batching: Annotated[Batching, _shorthand(bool, Batching, "enabled")] = Field(default_factory=Batching)
    instances: Annotated[Instances, _shorthand(int, Instances, "count")] = Field(default_factory=Instances)
    warmup: bool = Field(True, description="Run an example through each instance when it loads.")
    config: Passthrough = Field({}, description="Further fields of Triton's ModelConfig.")

    @property
    def links(self) -> dict[str, tuple[str, str]]:
        return {name: tensor.link for name, tensor in self.inputs.items() if tensor.link}

    @property
    def allowed_error(self) -> float:
        uses_tf32 = self.tf32 and self.format == "tensorrt" and self.precision == "fp32"
        return self.tolerance or DEFAULT_TOLERANCE["tf32" if uses_tf32 else self.precision]


# These shape config.pbtxt alone, so changing one exports nothing.
SERVING_KEYS = {"version", "batching", "instances", "warmup", "config"}


class Ensemble(Section):
    """Models that the server chains, wired by their `from` links."""

    steps: list[str] = Field(min_length=1, description="The models in it.")
    tolerance: Tolerance | None = Field(None, description="Default: the sum of the steps' tolerances.")
    version: Count = Field(1, description="Triton's model version.")
    config: Passthrough = Field({}, description="Further fields of Triton's ModelConfig.")


class Spec(Section):
    """A triton-builder spec. Paths are relative to this file."""

    version: Literal[1] = Field(1, description="The format of this file.")
    triton: Annotated[str, BeforeValidator(_release_tag, json_schema_input_type=str | float)] = Field(
        DEFAULT_RELEASE, description="The release of NVIDIA's Triton container to build for."
    )
    repository: str = Field("model_repository", min_length=1, description="Where the models are published.")
    target: Target = Field("auto", description="What to build for. auto takes the GPU, if there is one.")
    seed: NonNegativeInt = Field(0, lt=2**32, description="Seeds the factories, the sampled sizes and the examples.")
    requirements: list[Annotated[str, _matching(r"[^\r\n]+", "one line")]] = Field(
        [], description="What the factories need from pip, for the builder image of --in-container."
    )
    sources: dict[str, Source] = Field(min_length=1)
    dims: Dims = Field({}, description="Named axes. `batch` is Triton's batch.")
    models: dict[ModelName, Model] = Field(min_length=1)
    ensembles: dict[ModelName, Annotated[Ensemble, _shorthand(list, Ensemble, "steps")]] = {}
