"""The keys of builder.yaml. The JSON Schema for editors is generated from these classes."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Discriminator,
    Field,
    FiniteFloat,
    NonNegativeInt,
    Tag,
    field_validator,
    model_validator,
)

from triton_builder.core.axes import Axis, normalized, shape_at, value_at
from triton_builder.core.contract import Dim, DType, FormatName, Precision, Sizes, item_size
from triton_builder.core.fields import Line, Location, Section, matching
from triton_builder.core.gpu import Target
from triton_builder.core.releases import DEFAULT_RELEASE
from triton_builder.spec.criteria import ByOutput
from triton_builder.spec.sources import SourceSpec
from triton_builder.spec.task_kinds import TASK_KINDS
from triton_builder.spec.values import (
    DTYPE_ALIASES,
    PRECISION_ALIASES,
    AttributePath,
    Count,
    ExampleSources,
    FileTemplate,
    Function,
    GpuTypes,
    Identifier,
    ModelName,
    NamedAxis,
    Passthrough,
    ReleaseTag,
    Size,
    SourceLine,
    Tolerance,
    example_kind,
    one_of,
    shorthand,
)

DEFAULT_TOLERANCE = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 2e-2, "bf16": 5e-2, "int8": 5e-2, "fp8": 1e-1}
AUTO = "auto"
LARGEST_FLOAT = {"float16": 65504, "float32": 3.4028234663852886e38}


InputDType = Literal[DType, "bfloat16"]
KindName = Literal[*TASK_KINDS]  # type: ignore[valid-type]
Bound = int | FiniteFloat | NamedAxis


class DimRange(Section):
    """The sizes min, min + step, ... max. In a model or a profile, keys that are left out are inherited."""

    min: Size | None = Field(None, description="Smallest size, which may be 0. Default: 1.")
    opt: Size | None = Field(None, description="Usual size, for TensorRT and warm-up. Default: the middle.")
    max: Count | None = Field(None, description="Largest size.")
    step: Count | None = Field(None, description="Distance between sizes. Default: 1.")
    budget: Count | None = Field(None, description="The most rows times this size in a batch of a check or a task.")

    def resolve(self, base: Dim | None = None) -> Dim:
        low = (base.min if base else 1) if self.min is None else self.min
        high = self.max or (base.max if base else None)
        step = self.step or (base.step if base else 1)
        if high is None:
            raise ValueError("max is missing")
        if high < low:
            raise ValueError(f"max {high} is below min {low}")
        sizes = range(low, high + 1, step)
        usual = min(max(base.opt, low), high) if base else (low + high) // 2
        opt = sizes[(usual - low) // step] if self.opt is None else self.opt
        for key, size in (("max", high), ("opt", opt)):
            if size not in sizes:
                steps = f" in steps of {step}" if step > 1 else ""
                raise ValueError(f"{key} {size} is not among the sizes from {low} to {high}{steps}; set {key} to one")
        return Dim(min=low, opt=opt, max=high, step=step, budget=self.budget or (base.budget if base else None))


def _complete(dim: DimRange) -> DimRange:
    dim.resolve()
    return dim


def _dim(value: object) -> object:
    """Reads a number as a dim of that one size. The reader has inlined every derived dim that is sound."""
    if isinstance(value, str):
        raise ValueError(f"{normalized(value)!r} must derive from dims that are defined, and not in a circle")
    return dict.fromkeys(("min", "opt", "max"), value) if isinstance(value, int) else value


AnyDim = Annotated[DimRange, BeforeValidator(_dim, json_schema_input_type=int | str | DimRange)]
Dims = dict[Identifier, AnyDim]


def _number(value: object) -> object:
    """Reports a wrong value here, since a union reports its first alternative's complaint."""
    if not isinstance(value, int | float) or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(f"expected a number, true or false, got {value!r}")
    return value


def _number_or_text(value: object) -> object:
    return normalized(value) if isinstance(value, str) else _number(value)


class Input(Section):
    """One input tensor: a dtype and a shape, or a link to another model's output."""

    dtype: Annotated[InputDType, one_of(InputDType, DTYPE_ALIASES)] | None = None
    shape: list[Count | NamedAxis] | None = Field(
        None, max_length=16, description="Fixed sizes, names of dims, and arithmetic on them such as frames // 4."
    )
    range: tuple[Bound, Bound] | None = Field(
        None,
        description="Lowest and highest example value, each a number or a dim. Default: standard normal, or 0 and 1.",
    )
    mask: Literal["attention", "padding"] | None = Field(
        None, description="Its examples are masks of sequences: true on each one's tokens, or on the padding after it."
    )
    values: list[str] = Field([], description="The examples of a string input are drawn from these.")
    from_: Annotated[str, matching(r".+\.\w+", "MODEL.OUTPUT")] | None = Field(
        None, alias="from", description="MODEL.OUTPUT that feeds it; without a shape, also with its examples."
    )
    argument: Annotated[str, matching(r"\w+(\.[^.]+)*", "a parameter, or a path such as batch.video")] | None = Field(
        None, description="Its parameter, or its place in a dict or tuple argument: batch.video, state.0."
    )

    default: Annotated[bool | int | float | NamedAxis, BeforeValidator(_number_or_text)] | None = Field(
        None, description="Makes it optional. A request that lacks it gets a tensor full of this number, or dim's size."
    )
    pad_with: Annotated[bool | int | float, BeforeValidator(_number)] | None = Field(
        None, description="What batching.pad appends to it. Default: 0, or 1 for mask: padding."
    )

    @property
    def pad_value(self) -> float:
        return int(self.mask == "padding") if self.pad_with is None else self.pad_with

    @property
    def served_dtype(self) -> str:
        """Triton's PyTorch back end, JSON and NumPy all lack bfloat16."""
        return "float32" if self.dtype == "bfloat16" else str(self.dtype)

    def shape_at(self, sizes: Sizes) -> list[int]:
        return shape_at(self.shape or (), sizes)

    def range_at(self, sizes: Sizes) -> tuple[float, float] | None:
        if self.range is None:
            return None
        low, high = self.range
        return value_at(low, sizes), value_at(high, sizes)

    @property
    def wire(self) -> tuple[str, str] | None:
        """The model and the output that feed it in an ensemble."""
        if self.from_ is None:
            return None
        model, _, output = self.from_.rpartition(".")
        return model, output

    @property
    def link(self) -> tuple[str, str] | None:
        """The model and the output of `wire`, if they also supply this input's examples."""
        return self.wire if self.shape is None else None

    @field_validator("shape", mode="before")
    @classmethod
    def _has_sound_axes(cls, shape: object) -> object:
        """Reports a wrong axis here, since a union reports its first alternative's complaint."""
        for axis in shape if isinstance(shape, list) else ():
            if axis in (-1, None):
                raise ValueError("give an axis that varies a name, such as batch, and its sizes under 'dims'")
            if isinstance(axis, str):
                normalized(axis)
        return shape

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.link:
            if self.dtype or self.range or self.mask or self.values:
                raise ValueError("'from' supplies dtype, shape and range; remove them, or give the shape too")
        elif self.dtype is None or self.shape is None:
            raise ValueError("give 'dtype' and 'shape', or 'from'")
        elif bool(self.values or self.range or self.mask) and bool(self.values) != (self.dtype == "string"):
            raise ValueError("a string takes 'values'; other dtypes take 'range' or 'mask'")
        elif self.mask and (self.range or not self.shape):
            raise ValueError("a mask has no range, and at least one axis")
        elif self.range:
            _check_range(self.served_dtype, [bound for bound in self.range if not isinstance(bound, str)])
        return self

    @model_validator(mode="after")
    def _has_values_of_its_dtype(self) -> Self:
        if isinstance(self.default, float) and math.isinf(self.default):
            raise ValueError("a default must be finite")
        for key, value in (("default", self.default), ("pad_with", self.pad_with)):
            if value is not None and self.link:
                raise ValueError(f"'{key}' needs a 'dtype' and a 'shape' beside 'from'")
            if isinstance(value, int | float) and not _fits(value, self.served_dtype):
                raise ValueError(f"{key} {value} does not fit {self.dtype}")
        return self


def _check_range(dtype: str, bounds: list[float]) -> None:
    if bounds != sorted(bounds):
        raise ValueError(f"range {bounds} runs backwards")
    if not (dtype.startswith("float") or all(_fits(bound, dtype) for bound in bounds)):
        raise ValueError(f"range {bounds} does not fit {dtype}")


def _fits(value: float, dtype: str) -> bool:
    if dtype.startswith("float"):
        return math.isinf(value) or abs(value) <= LARGEST_FLOAT.get(dtype, math.inf)
    if dtype == "string":
        return False
    bits = 1 if dtype == "bool" else int(dtype.partition("int")[2])
    least = -(2 ** (bits - 1)) if dtype.startswith("int") else 0
    return isinstance(value, int) and least <= value < least + 2**bits


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class Output(Section):
    """One output of a Python model, whose code may ask for the dtype before it has run."""

    dtype: Annotated[DType, one_of(DType, DTYPE_ALIASES)]
    shape: list[Count | NamedAxis] | None = Field(
        None, max_length=16, description="Default: discovered. Any name marks an axis that varies."
    )


class Batching(Section):
    """How Triton batches requests."""

    enabled: bool = Field(True, description="False gives max_batch_size 0, and makes batch an ordinary axis.")
    dynamic: bool = Field(True, description="Whether the server merges requests into batches.")
    max_queue_delay_us: NonNegativeInt = Field(100, lt=2**63, description="How long a request may wait for others.")
    ragged: bool = Field(False, description="Whether a Python model gets requests of different shapes together.")
    pad: Annotated[list[Identifier], BeforeValidator(_as_list, json_schema_input_type=str | list[str])] = Field(
        [], description="Dims along which requests are padded, so that those of different lengths merge."
    )
    preferred_sizes: list[Count] = Field([], description="Batch sizes that the server tries to form.")


class State(Section):
    """An input that the server carries from each request of a sequence to the next."""

    next: Identifier = Field(description="The output that is its next value.")
    initial: int | FiniteFloat | AttributePath = Field(
        0, description="What a sequence starts with: a number, or the path of a tensor in the module."
    )


class Sequences(Section):
    """How Triton keeps the sequences of a model that has state."""

    idle_timeout: FiniteFloat = Field(60, ge=1e-3, le=1e9, description="Seconds after which a silent one is dropped.")
    max_live: Count = Field(256, description="Live sequences in each instance. Further ones wait for a place.")


class Instances(Section):
    """The copies of a model that Triton runs."""

    count: Count = Field(1, description="Copies per GPU, or on the CPU. A task's default is its model's count.")
    kind: Literal["auto", "cpu", "gpu"] = Field("auto", description="auto takes the server's GPUs, if it has any.")
    gpus: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], description="GPU indices. Default: all.")

    @property
    def device(self) -> Literal["auto", "cpu", "gpu"]:
        """The `kind`, which naming GPUs settles too."""
        return "gpu" if self.gpus else self.kind


class TensorRT(Section):
    """Settings of the TensorRT builder."""

    workspace: ByteSize | None = Field(None, description="Limit on scratch memory, such as 4GiB.")
    timing_cache: bool = Field(True, description="Reuse the kernel timings of earlier builds on this GPU.")
    version_compatible: bool = Field(False, description="Let newer TensorRT runtimes load the plan.")
    hardware_compatibility: Literal["none", "same_compute_capability", "ampere_plus"] = Field(
        "none", description="Which other GPUs may load the plan."
    )


STEP = "step"  # the method of a decoder with a key-value cache
OWN_LABELS = "id2label"  # those of a transformers model's config


class Model(Section):
    """One Triton model."""

    source: str | None = Field(None, description="The source that holds the module. A Python model may have none.")
    module: AttributePath | None = Field(
        None, description="Attribute path or call, such as encoder or encoder_jit(). Default: the whole module."
    )
    method: Identifier = Field("forward", description="The method to export.")
    prepare: Function | None = Field(None, description="A function that readies a copy of the module for export.")
    format: Annotated[FormatName, one_of(FormatName, {"trt": "tensorrt"})]
    precision: Annotated[Precision, one_of(Precision, PRECISION_ALIASES)] = Field(
        "fp32", description="What the model computes in. Inputs and outputs keep their dtype."
    )
    keep_fp32: Annotated[
        Annotated[list[Line], Tag("list")] | Annotated[Literal["auto"], Tag("word")],
        Discriminator(lambda value: "word" if value == AUTO else "list"),
    ] = Field([], description="Sub-modules that stay in fp32, by name or pattern; auto finds a small set.")
    calibration: Location | None = Field(
        None, description="Data for int8 and fp8: a file or folder of tensors, or of a task's texts, images or audio."
    )
    calibration_column: str | None = Field(None, description="The column with the texts, if `calibration` is a table.")
    inputs: dict[Identifier, Input] = Field(min_length=1, description="Bound to parameters by name, else by order.")
    constants: dict[str, Any] = Field(
        {}, description="Arguments that are fixed at export, by parameter or dotted path."
    )
    examples: ExampleSources | None = Field(
        None, description="FILE.py:NAME of a function, .safetensors or .npz files, or folders of recorded requests."
    )
    batch_axis: dict[Identifier, Annotated[int, Field(ge=0, lt=16)]] = Field(
        {}, description="By tensor: where the module has the batch, if not first. It is served with the batch first."
    )
    outputs: list[Identifier] | dict[Identifier, Output | NonNegativeInt | str] | None = Field(
        None, description="Names for the outputs, or a mapping from name to index or key; for Python, to a dtype."
    )
    state: dict[Identifier, Annotated[State, shorthand(str, State, "next")]] = Field(
        {}, description="By input: the output that is its next value. Clients then send neither, and use sequences."
    )
    labels: dict[Identifier, Location | list[Line | int]] = Field(
        {}, description="By output: a list of its classes, a file with one on each line, or id2label."
    )
    code: Location | None = Field(None, description="A Python model's file, or its folder with a model.py.")
    files: list[Location] = Field([], description="Further files or URLs to put beside its model.py.")
    calls: list[str] = Field([], description="The models that it sends requests to.")
    requirements: list[Line] = Field([], description="What it needs from pip, for the serving image.")
    decoupled: bool = Field(False, description="Whether it sends its responses through get_response_sender().")
    export_as: FileTemplate | None = Field(
        None, description="The file that `export` writes, with {model}, {checkpoint} and {weights} filled in."
    )
    dims: Dims = Field({}, description="This model's own dims, and changes to the shared ones.")
    tolerance: Annotated[
        Annotated[Tolerance | None, Tag("number")] | Annotated[ByOutput, Tag("mapping")],
        Discriminator(lambda value: "mapping" if isinstance(value, dict) else "number"),
    ] = Field(None, description="Largest error, relative to an output's scale; or criteria, by output.")
    accept_frozen: list[SourceLine] = Field(
        [], description="Lines, as FILE.py:LINE, whose Python value an export may freeze without proof or guard."
    )
    accept_special_error: Annotated[FiniteFloat, Field(gt=0)] | None = Field(
        None, description="The error that a lower precision may have on special values, such as silence."
    )
    opset: int = Field(18, ge=9, description="ONNX opset, for the onnx and tensorrt formats.")
    external_data: bool = Field(False, description="Keep ONNX weights in a file of their own, even if they are small.")
    tf32: bool = Field(False, description="Let a GPU compute fp32 in TF32, which is faster and less exact.")
    profiles: list[Dims] = Field(
        [], max_length=32, description="TensorRT profiles, each a part of the dims. Default: one for all."
    )
    tensorrt: TensorRT = Field(default_factory=TensorRT)
    version: Count = Field(1, description="Triton's model version.")
    batching: Annotated[Batching, shorthand(bool, Batching, "enabled")] = Field(default_factory=Batching)
    sequences: Sequences = Field(default_factory=Sequences)
    instances: Annotated[Instances, shorthand(int, Instances, "count")] = Field(default_factory=Instances)
    threads: Count | None = Field(None, description="CPU threads within one instance. Default: the runtime's own.")
    warmup: bool = Field(True, description="Run an example through each instance when it loads.")
    config: Passthrough = Field({}, description="Further fields of Triton's ModelConfig.")

    @property
    def has_own_code(self) -> bool:
        """Whether Triton runs the user's code itself, so that nothing is exported."""
        return self.code is not None

    @property
    def defaults(self) -> dict[str, float | str]:
        """By optional input."""
        return {name: tensor.default for name, tensor in self.inputs.items() if tensor.default is not None}

    @property
    def has_front(self) -> bool:
        """Whether clients call a generated Python model, which completes or pads their requests."""
        return bool(self.defaults or self.batching.pad)

    @property
    def is_decoupled(self) -> bool:
        return self.decoupled or bool((self.config.get("model_transaction_policy") or {}).get("decoupled"))

    def batch_first_shape(self, name: str) -> list[Axis]:
        """Returns an input's declared shape, with its `batch_axis` moved to the front."""
        shape = list(self.inputs[name].shape or ())
        if 0 < (axis := self.batch_axis.get(name, 0)) < len(shape):
            shape.insert(0, shape.pop(axis))
        return shape

    def input_bytes(self, sizes: Sizes) -> int:
        """Returns the total bytes, at these sizes, of the inputs that declare their own shape."""
        declared = (tensor for tensor in self.inputs.values() if not tensor.link)
        return sum(math.prod(tensor.shape_at(sizes)) * item_size(tensor.served_dtype) for tensor in declared)

    @property
    def declared_outputs(self) -> dict[str, Output]:
        pairs = self.outputs.items() if isinstance(self.outputs, dict) else ()
        return {name: output for name, output in pairs if isinstance(output, Output)}

    @property
    def selected_outputs(self) -> list[str] | dict[str, int | str] | None:
        """The names or selectors that pick the outputs from what the module returns."""
        if not isinstance(self.outputs, dict):
            return self.outputs
        return list(self.declared_outputs) or {
            name: key for name, key in self.outputs.items() if not isinstance(key, Output)
        }

    @property
    def example_function(self) -> str | None:
        return next(iter(self._examples_of("function")), None)

    @property
    def functions(self) -> list[str]:
        """The user's functions that it names."""
        criteria = self.tolerance.values() if isinstance(self.tolerance, dict) else ()
        return [one for one in (self.example_function, self.prepare, *(own.function for own in criteria)) if one]

    @property
    def example_files(self) -> list[str]:
        return self._examples_of("file")

    @property
    def request_folders(self) -> list[str]:
        return self._examples_of("folder")

    def _examples_of(self, kind: str) -> list[str]:
        listed = [self.examples] if isinstance(self.examples, str) else self.examples or []
        return [written for written in listed if example_kind(written) == kind]

    @property
    def links(self) -> dict[str, tuple[str, str]]:
        return {name: tensor.link for name, tensor in self.inputs.items() if tensor.link}

    @property
    def wires(self) -> dict[str, tuple[str, str]]:
        return {name: tensor.wire for name, tensor in self.inputs.items() if tensor.wire}

    @property
    def allowed_error(self) -> float:
        uses_tf32 = self.tf32 and self.precision == "fp32"
        own = None if isinstance(self.tolerance, dict) else self.tolerance
        return own or DEFAULT_TOLERANCE["tf32" if uses_tf32 else self.precision]

    @property
    def kept(self) -> list[str]:
        """The patterns of `keep_fp32`. With `auto` there are none until the search has set them."""
        return [] if isinstance(self.keep_fp32, str) else self.keep_fp32

    @property
    def searches_fp32(self) -> bool:
        return self.keep_fp32 == AUTO and self.precision != "fp32"

    @property
    def is_quantized(self) -> bool:
        return self.precision in ("int8", "fp8")

    @property
    def is_calibrated(self) -> bool:
        """Whether its activations have fixed scales. Otherwise int8 finds them at run time, as only a CPU can."""
        return self.is_quantized and self.calibration is not None


# These shape config.pbtxt alone, so changing one exports nothing.
SERVING_KEYS = {"version", "batching", "sequences", "instances", "threads", "warmup", "max_queue", "config"}


StepTensor = Annotated[str, matching(r".+\.\w+", "STEP.TENSOR")]


class Ensemble(Section):
    """Models that the server chains, wired by their `from` links."""

    steps: list[str] = Field(min_length=1, description="The models in it.")
    inputs: dict[
        Identifier, Annotated[list[StepTensor], BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
    ] = Field({}, description="Its own names for inputs: the STEP.INPUT that each feeds, or several.")
    outputs: dict[Identifier, StepTensor] = Field(
        {}, description="Its outputs, each a STEP.OUTPUT. Default: those that no step consumes."
    )
    tolerance: Tolerance | None = Field(None, description="Default: the sum of the steps' tolerances.")
    version: Count = Field(1, description="Triton's model version.")
    config: Passthrough = Field({}, description="Further fields of Triton's ModelConfig.")

    @property
    def input_names(self) -> dict[tuple[str, str], str]:
        """By step and input."""
        return {step_and_tensor(target): name for name, targets in self.inputs.items() for target in targets}

    @property
    def output_names(self) -> dict[tuple[str, str], str]:
        return {step_and_tensor(source): name for name, source in self.outputs.items()}


def step_and_tensor(written: str) -> tuple[str, str]:
    step, _, tensor = written.rpartition(".")
    return step, tensor


class Task(Section):
    """A served model that takes texts or files, and calls a model of the spec."""

    model: str = Field(description="The model that it calls. A decoder's `from` links lead to its encoder.")
    kind: Annotated[KindName, one_of(KindName)] | None = Field(None, description="Default: the task's name.")
    processor: Location | None = Field(
        None, description="A Hub id, folder or URL with the tokenizer or processor. Default: the model's own."
    )
    output: Identifier | None = Field(None, description="The output to use. Default: embedding, logits or the first.")
    activation: Literal["softmax", "sigmoid", "none"] | None = Field(
        None, description="What turns logits into scores. Default: what the model's files say."
    )
    truncate: bool = Field(False, description="Cut a text that is beyond the model's dim, and do not refuse it.")
    prompts: dict[str, str] = Field({}, description="By name: what goes before a text. Adds to the model's own.")
    default_prompt_name: str | None = Field(None, description="The prompt of a request that names none.")
    generation: dict[str, Any] = Field({}, description="Changes to the model's generation config.")
    examples: list[str] = Field([], max_length=1000, description="Further texts or files to check it on.")
    tolerance: Tolerance | None = Field(None, description="Largest error. Default: the sum of its models'.")
    max_queue: Count = Field(256, description="The requests that each instance holds. It refuses further ones.")
    version: Count = Field(1, description="Triton's model version.")
    instances: Annotated[Instances, shorthand(int, Instances, "count")] = Field(default_factory=Instances)
    config: Passthrough = Field({}, description="Further fields of Triton's ModelConfig.")


class Spec(Section):
    """A triton-builder spec. Paths are relative to this file."""

    version: Literal[1] = Field(1, description="The format of this file.")
    triton: ReleaseTag = Field(DEFAULT_RELEASE, description="The release of NVIDIA's Triton container to build for.")
    repository: Location = Field("model_repository", description="Where the models are published.")
    target: Annotated[Target, one_of(Target)] = Field(
        "auto", description="What to build for. auto takes the GPU, if there is one."
    )
    gpus: GpuTypes = Field({}, description="The types of GPU that each get a plan, such as [L4, H100].")
    seed: NonNegativeInt = Field(0, lt=2**32, description="Seeds the factories, the sampled sizes and the examples.")
    requirements: list[Line] = Field([], description="What the factories need from pip, for --in-container and --ray.")
    sources: dict[str, SourceSpec] = {}
    dims: dict[Identifier, Annotated[AnyDim, AfterValidator(_complete)]] = Field(
        {}, description="Named axes. `batch` is Triton's batch."
    )
    models: dict[ModelName, Model] = Field(min_length=1)
    ensembles: dict[ModelName, Annotated[Ensemble, shorthand(list, Ensemble, "steps")]] = {}
    tasks: dict[ModelName, Annotated[Task, shorthand(str, Task, "model")]] = {}
