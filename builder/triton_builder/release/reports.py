"""What `image`, `deploy` and `rollback` return, and print with --json."""

from collections.abc import Iterable, Mapping
from typing import Literal

from triton_builder.core.contract import Frozen
from triton_builder.release.comparison.results import OutputChange
from triton_builder.serving.reports import Report


class ImageReport(Report):
    tag: str
    image_id: str
    digest: str | None  # the registry's digest; None unless pushed


class DeployedModel(Frozen):
    name: str
    status: Literal["added", "updated", "restored", "unchanged"]
    version: int
    previous_version: int | None
    answers: list[OutputChange] = []  # how those to the recorded cases change; empty if none could be compared


class DeployReport(Frozen):
    destination: str
    deployment: int | None  # its number, for `rollback --to`; None for a dry run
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
