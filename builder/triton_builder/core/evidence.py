"""What was built and how far it was proven. The cache stores this, and a model's manifest repeats it."""

from typing import Literal

from triton_builder.core.contract import Contract, Format, Frozen, Precision, Sizes
from triton_builder.core.gpu import Gpu

Level = Literal["compiled", "checked", "served"]


# Whether a GPU computes fp32 in TF32. With "server", the server's NVIDIA_TF32_OVERRIDE decides.
Tf32 = Literal["off", "on", "server"]


class Check(Frozen):
    sizes: Sizes
    why: str
    errors: dict[str, float]  # by output
    profile: int | None = None  # of a TensorRT plan
    gpu_type: str | None = None  # whose plan it was, if the spec lists types


class Plan(Frozen):
    file: str
    library: Literal["tensorrt", "tensorrt_rtx"]
    library_version: str
    level: Level
    gpu_type: str | None = None  # as the spec lists it
    gpu: Gpu | None = None  # that built and checked it
    version_compatible: bool = False
    hardware_compatibility: str = "none"
    profiles: list[dict[str, list[list[int]]]]  # by input: the min, opt and max shapes


class Weights(Frozen):
    factory: str | None = None
    huggingface: str | None = None
    nemo: str | None = None
    checkpoint: str | None = None
    sha256: str | None = None  # of the checkpoint, or else of the Hugging Face or NeMo model
    kind: Literal["ema", "regular"] | None = None
    prefix: str | None = None
    hub: dict[str, str] = {}  # the commit of each Hub repository that was read


class Step(Frozen):
    """One model of an ensemble. Both maps lead from the model's tensor names to the ensemble's."""

    model: str
    inputs: dict[str, str]
    outputs: dict[str, str]


class Evidence(Frozen):
    format: Format | Literal["ensemble"]
    precision: Precision | None = None
    tf32: Tf32 | None = None
    platform: str  # Triton's name for what it will load
    level: Level
    contract: Contract
    unbatchable: str | None = None  # why Triton must not batch this model
    largest_request: int = 0  # the bytes of the inputs of the largest case
    tolerance: float
    scales: dict[str, float] = {}  # the usual size of each output that may have too few elements to show its own
    route: str | None = None
    checks: list[Check] = []
    plans: list[Plan] = []  # one for each type of GPU
    steps: list[Step] = []
    calls: list[str] = []  # the models that a Python model calls
    requirements: list[str] = []  # what it needs from pip
    weights: list[Weights]
    tools: dict[str, str]
    gpu: Gpu | None = None
    notes: list[str] = []
    files: dict[str, str] = {}  # SHA-256 by relative path

    @property
    def needs(self) -> list[str]:
        """The models that must be loaded for this one to answer."""
        return [*(step.model for step in self.steps), *self.calls]

    @property
    def has_stand_in(self) -> bool:
        """Whether an ONNX graph is served in the place of its plans."""
        return any(plan.level == "compiled" for plan in self.plans)
