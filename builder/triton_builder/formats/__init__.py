"""The formats that a model can be built in. Other layers reach them only through the interface in `base`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from triton_builder.core.errors import InputError
from triton_builder.core.manifest import Manifest
from triton_builder.core.runtime import Conflict, Runtime
from triton_builder.formats.aoti import Aoti
from triton_builder.formats.base import ExportFormat, Format
from triton_builder.formats.onnx import Onnx
from triton_builder.formats.python import Python
from triton_builder.formats.tensorrt import TensorRt
from triton_builder.formats.torchscript import TorchScript
from triton_builder.spec.project import Project
from triton_builder.spec.reader import read_project

# In the order in which `tune` tries them.
EXPORT_FORMATS: dict[str, ExportFormat] = {one.name: one for one in (TensorRt(), Onnx(), TorchScript(), Aoti())}
FORMATS: dict[str, Format] = {**EXPORT_FORMATS, Python.name: Python()}


def load_project(spec: Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Project:
    """Reads a spec, and checks each model by the rules of its format."""
    return read_project(spec, overrides, FORMATS)


def export_format(project: Project, name: str) -> ExportFormat | None:
    """Returns a model's export format, or None for an ensemble or a Python model."""
    return EXPORT_FORMATS.get(project.spec.models[name].format) if name in project.spec.models else None


def builds_plans(project: Project, name: str) -> bool:
    return (form := export_format(project, name)) is not None and form.builds_plans


def find_conflicts(manifest: Manifest, runtime: Runtime) -> Iterable[Conflict]:
    return (
        FORMATS[manifest.format].conflicts(manifest, runtime)
        if manifest.format in FORMATS and not manifest.hand_written
        else ()
    )


def require_takes_onnx(name: str, precision: str = "fp32") -> None:
    if not EXPORT_FORMATS[name].takes_onnx or precision == "bf16":
        names = " and ".join(sorted(one.name for one in EXPORT_FORMATS.values() if one.takes_onnx))
        raise InputError(f"an ONNX file can become the formats {names}, in fp32, fp16, int8 or fp8")
