"""The interface of a format. Importing a format imports no runtime, since even a no-op build uses them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from triton_builder.core.contract import Contract, Dim, Precision
from triton_builder.core.errors import Bug
from triton_builder.core.evidence import Artifact, Evidence, FrozenKind
from triton_builder.core.manifest import Manifest
from triton_builder.core.releases import Release
from triton_builder.core.runtime import Conflict, Runtime
from triton_builder.spec.rules import FormatRules
from triton_builder.spec.schema import Model

if TYPE_CHECKING:
    from triton_builder.core.cases import Arrays
    from triton_builder.core.runner import Runner
    from triton_builder.formats.request import ExportRequest

# Writes a calibrated artifact into a folder. The request says what stays in fp32.
Quantize = Callable[["ExportRequest", Path], None]
OWN_CODE_KEYS = {"code", "files", "calls", "requirements", "decoupled"}
TRACING: Sequence[FrozenKind] = ("data", "noise", "size", "size condition")  # what a trace freezes


@dataclass(frozen=True)
class Route:
    """One way to export a module."""

    export: Callable[["ExportRequest", Path], Artifact]  # writes the files into the folder, or raises CheckError
    freezes: Sequence[FrozenKind] = ()  # the Python values that it records as constants, with no word
    can_guard: bool = False  # whether it builds the request's guards into the artifact


@dataclass(frozen=True)
class Serving:
    """What Triton needs to serve an artifact, beyond its tensors and the spec's own settings."""

    config: dict[str, Any]  # fields of Triton's ModelConfig
    instances: dict[str, Any] = field(default_factory=dict)  # fields of its instance group
    needs_gpu: bool = False  # regardless of the instance kind
    unbatchable: str | None = None  # why the back end must not batch it
    # Maps the user's tensor names to those that the back end requires. A wrapping ensemble exposes the user's.
    names: Mapping[str, str] = field(default_factory=dict)
    warmup_runs: int = 1  # of each sample
    notes: Sequence[str] = ()
    details: Sequence[str] = ()


@dataclass(frozen=True)
class Library:
    """A library that a format is built with."""

    purpose: str
    module: str
    fix: str


class Format(FormatRules, Protocol):
    """How one kind of model is specified and served."""

    name: str
    server_environment: Mapping[str, str] = {}
    builds_plans: bool = False  # whether it builds a plan for each of the spec's `gpus`

    def serving(self, evidence: Evidence, model: Model, release: Release) -> Serving: ...

    def runtime_package(self, manifest: Manifest) -> str | None:
        """Returns the package that the embedded server imports to serve the model."""
        return None

    def conflicts(self, manifest: Manifest, runtime: Runtime) -> Iterable[Conflict]:
        """Returns the version and GPU conflicts that may keep the model from loading on a server."""
        return ()


class ExportFormat(Format, Protocol):
    """A format that is exported from a module."""

    precisions: Sequence[Precision] = ("fp32", "fp16", "bf16")
    takes_onnx: bool = False  # whether its source may be an ONNX file
    has_threads: bool = True  # whether `threads` has an effect on a CPU

    def wrong_settings(self, model: Model, release: Release) -> Iterator[tuple[str, str]]:
        if model.source is None:
            yield "source", "this is required"
        for key in sorted(model.model_fields_set & OWN_CODE_KEYS):
            yield key, "this goes with format: python"
        if model.precision not in self.precisions:
            where = f"{model.precision} goes with format: {'onnx or ' * (model.precision == 'int8')}tensorrt"
            yield "precision", f"format {self.name} has {', '.join(self.precisions)}; {where}"
        if model.declared_outputs:
            yield "outputs", "their dtypes are discovered; give names, or a mapping from name to index or key"
        elif strings := [name for name, tensor in model.inputs.items() if tensor.dtype == "string"]:
            yield "inputs", f"'{strings[0]}' is a string, which only format: python takes"

    def libraries(self, *, on_gpu: bool) -> Sequence[Library]:
        return ()

    def require_programs(self) -> None:
        """Raises MachineError if this machine lacks a program that the export runs."""
        return

    def needs_gpu(self, model: Model, *, on_gpu: bool) -> bool:
        """Whether only a GPU can serve the model, if it is built for that target."""
        return False

    def may_differ_on_cpu(self, model: Model) -> bool:
        """Whether a server with no GPU would load what has passed on one, and could give other answers."""
        return False

    def profiles(self, model: Model, dims: dict[str, Dim]) -> list[dict[str, Dim]]:
        """Returns the ranges of the dims that each get their own checks and warm-up."""
        return [dims]

    def export_settings(self, model: Model, release: Release) -> Mapping[str, object]:
        """Returns the settings for the export's cache key, other than the module, its inputs, dims and precision."""

    def routes(self, request: "ExportRequest") -> dict[str, Route]:
        """Returns the export routes by name, in order of preference."""

    def quantizer(self, request: "ExportRequest", exported: Path, batches: Sequence["Arrays"]) -> Quantize:
        """Calibrates an fp32 export on these inputs."""
        raise Bug(f"format {self.name} has a calibrated precision, and no quantizer")

    def compile_settings(self, model: Model) -> Mapping[str, object] | None:
        """Returns the settings for the compile step's cache key, or None if the format has no such step."""
        return None

    def compile(self, request: "ExportRequest", exported: Path, artifact: Artifact, folder: Path) -> Artifact:
        """Compiles the exported files into the files that are served."""
        raise Bug(f"format {self.name} has settings for a compile step, and no such step")

    def load(self, request: "ExportRequest", artifact: Artifact, folder: Path) -> Sequence["Runner"]:
        """Loads the final files as Triton's back end would: a runner for each way that it may run them."""

    def load_with_fixed_noise(self, request: "ExportRequest", artifact: Artifact, exported: Path) -> Sequence["Runner"]:
        """Loads the export of a model that samples, so that it draws the same noise as the reference."""
        from triton_builder.verification.behaviour.sampling import WithFixedNoise

        return [WithFixedNoise(runner) for runner in self.load(request, artifact, exported)]

    def tuned_precisions(self, *, on_gpu: bool, asked_for: bool) -> Sequence[Precision]:
        """Returns the precisions that `tune` tries. `asked_for` means that the spec or --formats names the format."""

    def tuned_settings(self, *, on_gpu: bool, batches: bool, at_opt: bool) -> Sequence[dict[str, Any]]:
        """Returns further model settings, which `tune` tries last. `at_opt` says that requests have the opt shape."""
        return ()


def threads_parameter(name: str, model: Model) -> dict[str, Any]:
    return {"parameters": {name: {"string_value": str(model.threads)}}} if model.threads else {}


def indexed_names(contract: Contract) -> dict[str, str]:
    """Returns each tensor's name in the PyTorch back end's form NAME__index. The states sort as they pair."""
    stems = {tensor.name: "INPUT" for tensor in contract.inputs} | {
        tensor.name: "OUTPUT" for tensor in contract.outputs
    }
    for rank, (name, output) in enumerate(contract.state.items()):
        stems |= {name: f"STATE{rank:04}", output: f"NEXT{rank:04}"}
    sides = (contract.inputs, contract.outputs)
    return {one.name: f"{stems[one.name]}__{index}" for side in sides for index, one in enumerate(side)}
