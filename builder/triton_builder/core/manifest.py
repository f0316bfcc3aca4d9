"""The schema of manifest.json, which describes a model and the checks that it passed."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from triton_builder.core.contract import Frozen
from triton_builder.core.evidence import PLAN_PLATFORM, Evidence

MANIFEST = "manifest.json"
HISTORY = "deployments.json"  # at the root of a `deploy` destination
FORMAT_VERSION = 1


class Served(Frozen):
    server: str  # embedded, docker, or remote for one that was running already
    image: str | None = None
    image_id: str | None = None
    server_version: str
    protocols: list[str]
    cases: int
    error: float  # the worst of any output in any case
    largest_merged_batch: int | None = None  # by the server's statistics; None if it merged nothing


class Manifest(Evidence):
    """A checked model as it is published.

    This is a released file format, with the fields of Evidence: one may be added with a default, and none may be
    renamed or removed.
    """

    format_version: int = FORMAT_VERSION
    name: str
    version: int
    triton: str
    target: Literal["gpu", "cpu"]
    fell_back: bool = False  # a plan fell back to its ONNX graph because no GPU was found
    max_batch_size: int  # for a task, the most rows of a request, whatever its config says
    dynamic_batching: bool
    ragged: bool = False  # requests of different shapes merge
    takes_sequences: bool = False  # each request must have a sequence id
    needs_gpu: bool
    needs_python: bool = False  # it is a Python model, or needs one
    python_config: str | None = None  # the digest of a Python model's `config`, which can change its answers
    request_bytes: int = 0  # of the largest HTTP request that clients send it
    shared_memory_bytes: int = 0  # of /dev/shm
    cuda_pool_bytes: dict[int, int] = {}  # of Triton's pool, by GPU
    thread_pool: Literal["shared", "own"] | None = None  # that it wants of ONNX Runtime, whose choice is server-wide
    served: Served | None = None
    fingerprint: str  # a digest of every input that determines this folder's files
    part_of: str | None = None  # the model that clients call, if this one only works behind it
    hand_written: bool = False  # this tool did not build it, and has all this from its config
    built_from: dict[str, str] = {}  # a short digest of each setting, to tell a later build what has changed

    @property
    def needs(self) -> list[str]:
        """The models that must be loaded for this one to answer."""
        return [*(step.model for step in self.steps), *self.calls]

    @property
    def part(self) -> str | None:
        """The inner model that holds the artifact behind an ensemble or a front, or that gathers a task's cache."""
        if gatherer_of(self.name) in self.calls and self.task:
            return gatherer_of(self.name)
        # A front keeps the format of its exported model, unlike a Python model of the user's.
        if self.format != "python" and self.calls == [inner_of(self.name, self.format)]:
            return self.calls[0]
        return self.steps[0].model if self.steps and self.format != "ensemble" else None

    @property
    def serves_plan(self) -> bool:
        return self.platform == PLAN_PLATFORM

    @property
    def error(self) -> float | None:
        """The worst error that any check measured."""
        errors = [error for check in self.checks for error in check.errors.values()]
        return max([*errors, self.served.error] if self.served else errors, default=None)

    @property
    def compute_capabilities(self) -> set[str] | None:
        """The compute capabilities that have a plan. None if the plan loads on Ampere and all later GPUs."""
        if any(plan.hardware_compatibility == "ampere_plus" and not plan.gpu_type for plan in self.plans):
            return None
        return {plan.gpu.compute_capability for plan in self.plans if plan.gpu}

    def validated(self, served: Served) -> Self:
        return self.model_copy(update={"level": "served", "served": served})

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(self.as_json())

    def as_json(self) -> bytes:
        fields: dict[str, Any] = {"format_version": self.format_version, "name": self.name} | self.model_dump(
            mode="json"
        )
        # A line per field and per check: there may be hundreds of checks.
        lines = {key: json.dumps(value) for key, value in fields.items()}
        if self.checks:
            lines["checks"] = "[\n    " + ",\n    ".join(map(json.dumps, fields["checks"])) + "\n  ]"
        return ("{\n" + ",\n".join(f'  "{key}": {text}' for key, text in lines.items()) + "\n}\n").encode()

    def altered_files(self, folder: Path, digest: Callable[[Path], str | None]) -> list[str]:
        return [name for name, expected in self.files.items() if digest(folder / name) != expected]


def inner_of(name: str, format_name: str) -> str:
    return f"{name}.{format_name}"


def gatherer_of(task: str) -> str:
    return f"{task}.cache"


def called_by_clients(manifests: Mapping[str, Manifest]) -> dict[str, Manifest]:
    """Returns the manifests without the inner models that work behind others."""
    return {name: manifest for name, manifest in manifests.items() if not manifest.part_of}
