"""What a manifest records about the build that laid its model out."""

from dataclasses import dataclass
from typing import Literal

from triton_builder.formats import builds_plans
from triton_builder.spec.project import Project


@dataclass(frozen=True)
class Origin:
    target: Literal["gpu", "cpu"]
    fell_back: bool
    fingerprint: str
    built_from: dict[str, str]


def allows_tf32_override(project: Project) -> bool:
    """Whether the spec's server may run with NVIDIA_TF32_OVERRIDE=0."""
    return not any(builds_plans(project, name) or model.tf32 for name, model in project.spec.models.items())
