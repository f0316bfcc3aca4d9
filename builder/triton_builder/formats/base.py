"""What a format is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from triton_builder.core.cases import Case
from triton_builder.core.contract import Contract
from triton_builder.core.evidence import Check, Plan, Tf32
from triton_builder.core.gpu import Gpu
from triton_builder.core.releases import Release
from triton_builder.core.runner import Runner
from triton_builder.sources.eager.call import Call
from triton_builder.sources.eager.tensors import to_tensors
from triton_builder.spec.schema import Model

Profile = dict[str, list[list[int]]]  # by input: the min, opt and max shapes


@dataclass(frozen=True)
class Job:
    name: str
    model: Model
    call: Call
    from_onnx: bool
    module: torch.nn.Module
    scripted: Callable[[], torch.nn.Module]
    example: Case
    device: str
    contract: Contract
    profiles: list[Profile]
    check: Callable[[Sequence[Runner]], list[Check]]
    release: Release
    gpu: Gpu | None
    gpu_type: Gpu | None  # of the spec's `gpus`
    folder: Path  # becomes the model's version folder
    scratch: Path
    cache: Path

    @property
    def can_script(self) -> bool:
        """keep_fp32 works through hooks, which do not compile."""
        return self.model.precision == "fp32" or not self.model.keep_fp32

    def fresh_example(self) -> tuple[torch.Tensor, ...]:
        return tuple(to_tensors(self.example.served().inputs, self.device).values())


@dataclass(frozen=True)
class Artifact:
    platform: str
    checks: list[Check]
    plan: Plan | None = None
    tools: dict[str, str] = field(default_factory=dict)
    tf32: Tf32 | None = None  # if it is not as the spec says


Route = Callable[[Job], Artifact]
