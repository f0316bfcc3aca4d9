"""Serves the models of an earlier deployment again."""

import os
from collections.abc import Mapping

from triton_builder.core.errors import InputError, abridge, machine_errors
from triton_builder.core.s3_settings import s3_settings
from triton_builder.release.deployment.destination import Destination
from triton_builder.release.deployment.switch import pinned_versions, require_seamless, switch
from triton_builder.release.reports import DeployReport, deployed_models
from triton_builder.system.storage.urls import open_remote


@machine_errors()
def rollback(
    destination: str | os.PathLike[str],
    *,
    to: int | None = None,
    force: bool = False,
    s3: Mapping[str, object] | None = None,
) -> DeployReport:
    """Restores an earlier deployment from the destination alone. Its models go back together, as they were checked."""
    place = Destination(open_remote(os.fspath(destination), s3_settings(s3)))
    place.require_deployed()
    with place.locked() as history:
        live = place.survey(())
        before = {name: model.version for name, model in live.items()}
        earlier = history.to_restore(to)
        manifests = {
            name: place.version(name, version).manifest for name, version in earlier.versions.items() if name in live
        }
        for name, manifest in manifests.items():
            place.require_whole(name, earlier.versions[name])
            if lacking := [need for need in manifest.needs if need not in live]:
                raise InputError(f"{name} needs {lacking[0]}, which has been deleted")
        notes, versions = require_seamless(live, manifests, force=force), dict(before)
        history.begin(place.remote, restores=earlier.number)
        for name, manifest in manifests.items():
            if manifest.files != live[name].manifest.files:
                # An ensemble keeps the current version loaded, and Triton serves the highest number.
                old = earlier.versions[name]
                versions[name] = (
                    place.renumber(name, old) if pinned_versions(live, name) and not manifest.hand_written else old
                )
        switch(place, live, manifests, versions)
        number = history.record(place.remote, versions, restores=earlier.number)
    notes.append(f"These are the models of deployment {earlier.number}.")
    if history.fall_back_to and to is None:
        notes.append("The last change had broken off. Roll back again to go further back.")
    if later := [name for name in live if name not in manifests]:
        notes.append(f"Added since, and still served: {abridge(later)}.")
    models = deployed_models(manifests, before, versions, "restored")
    return DeployReport(destination=str(place.remote), deployment=number, models=models, notes=notes)
