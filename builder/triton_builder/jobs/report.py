"""What `build` and `validate` return, and print with --json."""

from pathlib import Path
from typing import Literal, Self

from triton_builder.contract import BATCH, Frozen
from triton_builder.record import Level
from triton_builder.repository.manifest import Manifest, Served

Status = Literal["built", "cached", "unchanged", "validated"]


class ModelReport(Frozen):
    name: str
    status: Status
    format: str
    precision: str | None
    max_batch_size: int
    level: Level
    error: float | None
    tolerance: float
    served: Served | None
    notes: list[str]

    @classmethod
    def of(cls, manifest: Manifest, status: Status, obstacle: str | None = None) -> Self:
        notes = list(manifest.notes)
        if obstacle and not manifest.served:
            notes.append(f"Not run on Triton: {obstacle}.")
        elif manifest.served and manifest.dynamic_batching and not manifest.served.largest_merged_batch:
            fewest = manifest.contract.dims[BATCH].min
            if 2 * fewest <= manifest.max_batch_size:
                notes.append("Triton answered concurrent requests without merging any; try a longer queue delay.")
        copied = {name: getattr(manifest, name) for name in cls.model_fields if name != "status"}
        return cls.model_validate(copied | {"status": status, "notes": notes})


class Report(Frozen):
    repository: Path
    models: list[ModelReport]
    notes: list[str] = []


class BuildReport(Report):
    target: Literal["gpu", "cpu"]
