"""The records of a build's artifacts and checks, as the cache stores them."""

import math
from collections.abc import Iterable
from typing import Literal

from triton_builder.core.contract import Contract, FormatName, Frozen, Precision, Profile, Sizes
from triton_builder.core.gpu import Gpu

PLAN_PLATFORM = "tensorrt_plan"
Level = Literal["compiled", "checked", "served"]


# Whether a GPU computes fp32 in TF32. With "server", the server's NVIDIA_TF32_OVERRIDE decides.
Tf32 = Literal["off", "on", "server"]


FrozenKind = Literal["data", "noise", "size", "size condition"]
FrozenVerdict = Literal["no effect", "other values checked", "every size checked", "guarded", "accepted"]


class FrozenValue(Frozen):
    """A line that turns a tensor into a Python value which the export froze, and why it was published anyway."""

    line: str
    kind: FrozenKind
    verdict: FrozenVerdict


class Check(Frozen):
    sizes: Sizes
    why: str
    errors: dict[str, float]  # by output
    profile: int | None = None  # the index of the TensorRT profile that ran it
    gpu_type: str | None = None  # the GPU type of the checked plan, if the spec lists types


Excuse = Literal["rounding", "accepted", "unlike the calibration", "unlike a real cache"]
MeasureKind = Literal["error", "norm_error", "divergence", "cosine", "top_k", "function"]


class LeftOut(Frozen):
    """An output of a case that is beyond the tolerance, and why that has not failed the check."""

    sizes: Sizes
    why: str
    error: float
    output: str | None = None
    excuse: Excuse | None = None
    bound: float | None = None  # the error up to which the excuse holds


class Measure(Frozen):
    """How an output fared by one of the criteria of its tolerance: the worst value, or the mean over all rows."""

    output: str
    kind: MeasureKind
    label: str  # such as "top-5 agreement"
    value: float
    limit: float

    @property
    def figure(self) -> str:
        """The value, with as many digits as tell it from the limit."""
        return f"{self.value:.{max(4, len(f'{self.limit:.12g}') - 1)}g}"

    @property
    def is_floor(self) -> bool:
        """Whether the limit is the least value that passes, and not the greatest."""
        return self.kind in ("cosine", "top_k")

    @property
    def excess(self) -> float:
        """By what factor the artifact's error would have to shrink to meet the limit. Up to 1, it is met."""
        value, limit = self.value, self.limit
        if self.is_floor:
            value, limit = 1 - value, 1 - limit
        if math.isclose(value, limit, abs_tol=1e-12):
            return 1
        ratio = math.inf if math.isnan(value) else max(value, 0) / max(limit, 1e-12)
        return math.sqrt(ratio) if self.kind in ("cosine", "divergence") else ratio

    def __str__(self) -> str:
        bound = "at least" if self.is_floor else "at most"
        return f"{self.label} is {self.figure}, and must be {bound} {self.limit:.12g}"


class Lowering(Frozen):
    """What stayed in fp32 at a lower precision, and where the error arises."""

    keep_fp32: list[str]
    fp32_share: float  # of the multiply-adds
    layer_errors: dict[str, float]  # the largest estimated shares of the squared error, with nothing kept in fp32

    def keeps(self, name: str) -> bool:
        return is_within(name, self.keep_fp32)


def is_within(module: str, outer: Iterable[str]) -> bool:
    """Whether a sub-module is one of `outer`, or a part of one."""
    return any(f"{module}.".startswith(f"{name}.") for name in outer)


class Plan(Frozen):
    file: str
    library: Literal["tensorrt", "tensorrt_rtx"]
    library_version: str
    level: Level
    gpu_type: str | None = None  # as the spec lists it
    gpu: Gpu | None = None  # the GPU that built and checked it
    version_compatible: bool = False
    hardware_compatibility: str = "none"
    profiles: list[Profile]
    remainder: Literal["fp16", "fp32"] | None = None  # in a plan of 8 bits, the precision of all else
    fused_attention: bool | None = None  # None if its graph has no softmax


class Weights(Frozen):
    factory: str | None = None
    huggingface: str | None = None
    adapter: str | None = None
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


class Artifact(Frozen):
    """The files that an export or a compilation wrote, or the reason why it wrote none."""

    platform: str = ""  # Triton's platform name
    tools: dict[str, str] = {}
    tf32: Tf32 | None = None  # set only if it differs from the spec
    plan: Plan | None = None
    notes: list[str] = []
    failure: str | None = None
    made_from: str = ""  # a digest of the step's inputs that are known only once the model has run
    files: dict[str, str] = {}  # SHA-256 by relative path


class Evidence(Frozen):
    """A checked model: its contract, its files, and what was tried."""

    format: FormatName | Literal["ensemble", "other"]
    precision: Precision | None = None
    tf32: Tf32 | None = None
    platform: str  # Triton's platform name
    level: Level
    contract: Contract
    unbatchable: str | None = None  # why Triton must not batch this model
    largest_request: int = 0  # the bytes of the inputs of the largest case
    tolerance: float
    scales: dict[str, float] = {}  # the typical magnitude of each output that may be too small to estimate it from
    measures: list[Measure] = []
    leeway: float | None = None  # the relative error that a server may show, where that is not the tolerance
    probabilities: list[str] = []  # outputs whose leeway applies to their logarithms
    lowering: Lowering | None = None
    route: str | None = None
    checks: list[Check] = []
    left_out: list[LeftOut] = []
    frozen: list[FrozenValue] = []
    random_outputs: list[str] = []  # those that follow noise which the model draws afresh for each request
    plans: list[Plan] = []  # one for each type of GPU
    steps: list[Step] = []
    task: str | None = None  # its kind
    example: dict[str, str | int] = {}  # a request to a task, as `infer` takes it
    usual_cases: int = 0  # so many of a task's recorded cases, from the first, are ordinary requests
    decoupled: bool = False  # it may send any number of responses to a request
    calls: list[str] = []  # the models that a Python model calls; a task's main one comes first
    requirements: list[str] = []  # what it needs from pip
    weights: list[Weights]
    tools: dict[str, str]
    gpu: Gpu | None = None  # that checked it
    notes: list[str] = []  # what the user may have to act on
    details: list[str] = []  # what is only good to know
    files: dict[str, str] = {}  # SHA-256 by relative path

    @property
    def has_stand_in(self) -> bool:
        """Whether its plans were built without a GPU, so that their ONNX graph is served instead."""
        return any(plan.level == "compiled" for plan in self.plans)

    @property
    def accepted(self) -> LeftOut | None:
        """The largest error on special values that the user has accepted."""
        return max((one for one in self.left_out if one.excuse == "accepted"), key=lambda one: one.error, default=None)
