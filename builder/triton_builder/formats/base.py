"""The interface of a format. Importing a format imports no runtime, since a build with nothing to do asks them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from triton_builder.core.contract import Dim, Precision
from triton_builder.core.errors import Bug
from triton_builder.core.evidence import Artifact, Evidence
from triton_builder.core.manifest import Manifest
from triton_builder.core.releases import Release
from triton_builder.core.runtime import Conflict, Runtime
from triton_builder.spec.rules import FormatRules
from triton_builder.spec.schema import Model

if TYPE_CHECKING:
    from triton_builder.core.runner import Runner
    from triton_builder.formats.request import ExportRequest

OWN_CODE_KEYS = {"code", "files", "calls", "requirements"}
# Writes an artifact's files into the folder, or raises CheckError.
Route = Callable[["ExportRequest", Path], Artifact]


@dataclass(frozen=True)
class Serving:
    """What Triton needs to serve an artifact, beyond its tensors and the spec's own settings."""

    config: dict[str, Any]  # fields of Triton's ModelConfig
    instances: dict[str, Any] = field(default_factory=dict)  # fields of its instance group
    needs_gpu: bool = False  # whatever its instances say
    unbatchable: str | None = None  # why the back end must not batch it
    # By the user's name for a tensor, the one that the back end dictates. An ensemble in front then keeps the user's.
    names: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Requirement:
    """A library that `doctor` looks for."""

    purpose: str
    module: str
    fix: str


class Format(FormatRules, Protocol):
    """How one kind of model is specified and served."""

    name: str
    requirements: Sequence[Requirement] = ()
    server_environment: Mapping[str, str] = {}
    builds_plans: bool = False  # one for each of the spec's `gpus`

    def serving(self, evidence: Evidence, model: Model, release: Release) -> Serving: ...

    def runtime_package(self, manifest: Manifest) -> str | None:
        """What the embedded server imports to serve it."""
        return None

    def conflicts(self, manifest: Manifest, runtime: Runtime) -> Iterable[Conflict]:
        """What may keep it from loading in a server with other versions or GPUs."""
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
            yield "precision", f"format {self.name} has {', '.join(self.precisions)}; int8 goes with format: onnx"
        if model.declared_outputs:
            yield "outputs", "their dtypes are discovered; give names, or a mapping from name to index or key"
        elif strings := [name for name, tensor in model.inputs.items() if tensor.dtype == "string"]:
            yield "inputs", f"'{strings[0]}' is a string, which only format: python takes"

    def profiles(self, model: Model, dims: dict[str, Dim]) -> list[dict[str, Dim]]:
        """The parts of the dims that get their own checks and warm-up."""
        return [dims]

    def export_settings(self, model: Model, dims: dict[str, Dim], release: Release) -> Mapping[str, object]:
        """What decides the export beside the module, its inputs and its precision. These go into its cache key."""

    def routes(self, request: "ExportRequest") -> dict[str, Route]:
        """The ways to export, by name, the best first."""

    def compile_settings(self, model: Model) -> Mapping[str, object] | None:
        """What decides the compilation beside the export. None for a format with no such step."""
        return None

    def compile(self, request: "ExportRequest", exported: Path, artifact: Artifact, folder: Path) -> Artifact:
        """Makes the files that are served out of those that were exported."""
        raise Bug(f"format {self.name} has settings for a compile step, and no such step")

    def load(self, request: "ExportRequest", artifact: Artifact, folder: Path) -> Sequence["Runner"]:
        """Loads the final files as Triton's back end would: one runner, or one for each profile."""

    def tuned_precisions(self, *, on_gpu: bool, asked_for: bool) -> Sequence[Precision]:
        """Those that `tune` tries. `asked_for` says that the spec or --formats names this format."""

    def tuned_settings(self, *, on_gpu: bool) -> Sequence[dict[str, Any]]:
        """Further keys of a model that `tune` tries last."""
        return ()


def threads_parameter(name: str, model: Model) -> dict[str, Any]:
    return {"parameters": {name: {"string_value": str(model.threads)}}} if model.threads else {}
