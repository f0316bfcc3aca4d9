"""What `build`, `validate`, `image`, `deploy` and `rollback` return, and print with --json."""

from collections.abc import Iterable, Mapping, Sequence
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
    def of(cls, manifest: Manifest, status: Status, obstacle: str | None = None, warnings: Sequence[str] = ()) -> Self:
        notes = [*manifest.notes, *warnings]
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


class ImageReport(Report):
    tag: str
    image_id: str
    digest: str | None  # the registry's, so only after a push


class DeployedModel(Frozen):
    name: str
    status: Literal["added", "updated", "restored", "unchanged"]
    version: int
    previous_version: int | None


class DeployReport(Frozen):
    destination: str
    deployment: int  # its number, for `rollback --to`
    models: list[DeployedModel]
    notes: list[str]


def deployed_models(
    names: Iterable[str], before: Mapping[str, int], after: Mapping[str, int], change: Literal["updated", "restored"]
) -> list[DeployedModel]:
    return [
        DeployedModel(
            name=name,
            status="added" if name not in before else "unchanged" if before[name] == after[name] else change,
            version=after[name],
            previous_version=before.get(name),
        )
        for name in names
    ]


def reports_of(manifests: Mapping[str, Manifest], results: Mapping[str, Served]) -> list[ModelReport]:
    """Of published models that have just been validated again."""
    return [
        ModelReport.of(manifests[name].model_copy(update={"level": "served", "served": served}), "validated")
        for name, served in results.items()
    ]
