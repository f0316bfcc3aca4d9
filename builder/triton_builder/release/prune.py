"""Deletes the deployed versions that neither the server nor the next rollbacks need."""

import logging
import os
from collections.abc import Mapping

from triton_builder.core.contract import Frozen
from triton_builder.core.errors import InputError, machine_errors
from triton_builder.core.s3_settings import s3_settings
from triton_builder.release.deployment.destination import Destination
from triton_builder.system.storage.urls import open_remote

log = logging.getLogger(__name__)


class PrunedModel(Frozen):
    name: str
    kept: list[int]
    removed: list[int]


class PruneReport(Frozen):
    destination: str
    dry_run: bool
    models: list[PrunedModel]


@machine_errors()
def prune(
    destination: str | os.PathLike[str], *, keep: int = 2, dry_run: bool = False, s3: Mapping[str, object] | None = None
) -> PruneReport:
    """Deletes unneeded versions. `keep` is the number of consecutive rollbacks that must stay possible."""
    if keep < 1:
        raise InputError(f"keep must be at least 1, not {keep}", "A server may still be on the deployment before.")
    place = Destination(open_remote(os.fspath(destination), s3_settings(s3)))
    place.require_deployed()
    models = []
    with place.locked() as history:
        live = place.survey(())
        # Keep the previous deployment too: a server that has not polled yet still serves it.
        wanted = [*history.reachable(keep), *history.deployments[-2:]]
        in_use = [*(deployment.versions for deployment in wanted), *(model.pins for model in live.values())]
        for name, model in live.items():
            numbers = {*model.config.version_policy.specific.versions, *(versions.get(name) for versions in in_use)}
            present = place.versions(name)
            numbers |= {version.number for version in present if version.manifest.hand_written}  # not ours to delete
            kept = [version for version in present if version.number in numbers]
            removed = [version for version in present if version.number not in numbers]
            for version in [] if dry_run else removed:
                log.info("%s: deleting version %d", name, version.number)
                place.remove_version(version, keep={path for one in kept for path in one.paths.values()})
            models.append(
                PrunedModel(name=name, kept=[one.number for one in kept], removed=[one.number for one in removed])
            )
    return PruneReport(destination=str(place.remote), dry_run=dry_run, models=models)
