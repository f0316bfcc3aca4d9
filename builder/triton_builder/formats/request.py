"""The module to export, and the machine that it is exported for."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from triton_builder.core.cases import Case
from triton_builder.core.contract import Contract, Profile
from triton_builder.core.errors import CheckError
from triton_builder.core.gpu import Gpu
from triton_builder.core.releases import Release
from triton_builder.sources.eager.call import Boundary, Call, Rewrites
from triton_builder.sources.eager.tensors import to_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.spec.schema import Model
from triton_builder.verification.traces.conversions import Key
from triton_builder.verification.traces.observation import Tables


@dataclass(frozen=True)
class Target:
    release: Release
    gpu: Gpu | None  # this machine's GPU
    gpu_type: Gpu | None  # the entry of the spec's `gpus` to build for
    scratch: Path
    timings: Path  # the folder for compilers' timing and code caches

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"


@dataclass(frozen=True)
class ExportRequest:
    model: Model
    call: Call
    contract: Contract
    example: Case
    profiles: list[Profile]
    target: Target
    from_onnx: bool  # its source is an ONNX file, so there is no module to trace
    tables: Tables | None = None  # how the model treats a negative index; None for an ONNX file
    wide_results: bool = False  # the results of the sub-modules in `keep_fp32` are not cast down
    half_remainder: bool = False  # in a plan of 8 bits, all else computes in fp16
    is_searched: bool = False  # `keep_fp32` is not the user's own list
    # The frozen values to check at run time, and the error to give for each.
    guards: Mapping[Key, str] = field(default_factory=dict)

    def module(self, rewrites: Rewrites = nullcontext) -> torch.nn.Module:
        """Returns a module that takes and returns the contract's tensors, and computes in the spec's precision."""
        return Boundary(self.call_in_precision, self.contract, rewrites)

    @functools.cached_property
    def call_in_precision(self) -> Call:
        with reported_as(CheckError, f"it cannot be converted to {self.model.precision}"):
            return self.call.in_precision(self.model, wide_results=self.wide_results)

    @property
    def serving_gpu(self) -> Gpu | None:
        """The GPU to check the artifact on, or None if Triton runs it on the CPU."""
        return None if self.model.instances.device == "cpu" else self.target.gpu

    def with_settings(self, **changes: object) -> "ExportRequest":
        return replace(self, model=self.model.model_copy(update=changes))

    def scripted(self) -> torch.nn.Module:
        """Like `module`, but with the user's module compiled by torch.jit.script."""
        with self.exporting():
            return Boundary(self.call.scripted(self.model), self.contract)

    @property
    def can_script(self) -> bool:
        """False if keep_fp32 is in effect, since its hooks cannot be scripted."""
        return self.model.precision == "fp32" or not self.model.keep_fp32

    def example_tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(to_tensors(self.example.served().inputs, self.target.device).values())

    def exporting(self) -> AbstractContextManager[None]:
        """Reports an exporter's or runtime's error as a failed route. An error outside this context is a bug."""
        advice = "Try another format" if self.model.precision == "fp32" else "Try precision: fp32 or another format"
        return reported_as(
            CheckError, f"the {self.model.precision} export failed", f"{advice}. --verbose shows the traceback."
        )
