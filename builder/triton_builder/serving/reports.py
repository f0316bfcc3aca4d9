"""What `build`, `validate`, `image`, `deploy` and `rollback` return, and print with --json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

from triton_builder.core.contract import BATCH, Frozen
from triton_builder.core.evidence import LeftOut, Level, Lowering, Measure
from triton_builder.core.manifest import Manifest, Served

Status = Literal["built", "cached", "unchanged", "validated", "not tried"]


class ModelReport(Frozen):
    name: str
    status: Status
    format: str
    precision: str | None
    max_batch_size: int
    level: Level | Literal["loads", "answers"]  # those two for a model with no manifest
    error: float | None
    tolerance: float
    leeway: float | None = None
    measures: list[Measure] = []
    accepted: LeftOut | None = None
    lowering: Lowering | None = None
    served: Served | None
    has_stand_in: bool = False  # its plan has never run, and Triton serves the plan's ONNX graph
    notes: list[str]
    details: list[str] = []
    steps: list[str] = []  # the steps that this build ran

    @classmethod
    def of(cls, manifest: Manifest, status: Status, warnings: Sequence[str] = ()) -> Self:
        notes, details = [*manifest.notes, *warnings], list(manifest.details)
        if not manifest.served:
            notes.append("Not run on Triton: no server was asked for.")
        elif manifest.dynamic_batching and not manifest.served.largest_merged_batch:
            fewest = manifest.contract.dims[BATCH].min
            if 2 * fewest <= manifest.max_batch_size:
                details.append("Triton answered concurrent requests without merging any; try a longer queue delay.")
        copied = {name: getattr(manifest, name) for name in cls.model_fields if name not in ("status", "steps")}
        return cls.model_validate(copied | {"status": status, "notes": notes, "details": details})


class Report(Frozen):
    repository: Path | None  # None for a server alone
    models: list[ModelReport]
    notes: list[str] = []
    details: list[str] = []


class BuildReport(Report):
    repository: Path
    target: Literal["gpu", "cpu"]


class PlannedModel(Frozen):
    name: str
    status: Status  # the status that a real build would report
    steps: list[str]
    reason: str | None


class BuildPlan(Frozen):
    """What `build --dry-run` returns."""

    repository: Path
    target: Literal["gpu", "cpu"]
    models: list[PlannedModel]
    notes: list[str]


def reports_of(manifests: Mapping[str, Manifest], results: Mapping[str, Served]) -> list[ModelReport]:
    """Returns the reports of published models that have just been validated again."""
    return [ModelReport.of(manifests[name].validated(served), "validated") for name, served in results.items()]
