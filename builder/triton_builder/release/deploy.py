"""Publishes a built repository to a place that servers poll."""

import os
from collections.abc import Mapping
from pathlib import Path

from triton_builder.core.arguments import require_choice
from triton_builder.core.errors import InputError, abridge, machine_errors
from triton_builder.core.gpu import Target
from triton_builder.core.s3_settings import s3_settings
from triton_builder.release.deployment.destination import Destination
from triton_builder.release.deployment.switch import require_seamless, switch
from triton_builder.release.reports import DeployReport, deployed_models
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.repository.safeguards import notes_on_strangers, require_target, whole_models
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.storage.urls import open_remote


@machine_errors()
def deploy(
    repository: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    target: Target = "auto",
    force: bool = False,
    s3: Mapping[str, object] | None = None,
) -> DeployReport:
    """Uploads each changed model as a new version beside the old one, and switches once all are uploaded."""
    require_choice("target", target, Target)
    built = Repository(Path(repository))
    built.open()
    place = Destination(open_remote(os.fspath(destination), s3_settings(s3)))
    folder = place.remote.url.removeprefix("file://")
    if "://" not in folder and Path(folder).resolve().is_relative_to(built.root):
        raise InputError(f"{place.remote} is inside the repository itself", "Deploy to a place of its own.")
    manifests = whole_models(built, Cache(cache_folder()).digests)
    require_target(manifests, target)
    for name, manifest in manifests.items():
        if lacking := [need for need in manifest.needs if need not in manifests]:
            raise InputError(f"{name} needs {lacking[0]}, which the repository lacks", "Build it.")
    with place.locked() as history:
        live = place.survey(manifests)
        notes = require_seamless(live, manifests, force=force)
        before = {name: model.version for name, model in live.items()}
        versions = dict(before)
        history.begin(place.remote)
        for name, manifest in manifests.items():
            if name not in live or live[name].manifest.files != manifest.files:
                versions[name] = place.add_version(built.root / name, manifest, is_first=name not in live)
        if whole_models(built, Cache(cache_folder()).digests) != manifests:
            raise InputError(
                f"{built.root} was built again during the upload, so nothing was switched", "Deploy again."
            )
        switch(place, live, manifests, versions)
        number = history.record(place.remote, versions)
    changed = [name for name in manifests if versions[name] != before.get(name)]
    if unserved := [name for name in changed if not manifests[name].served]:
        notes.append(f"Not validated on Triton when they were built: {abridge(unserved)}.")
    notes += [
        f"{name} calls its models by name, so during the switch a request may meet old and new versions."
        for name, manifest in manifests.items()
        if name in live and manifest.calls and not live[name].pins and len({name, *manifest.calls} & set(changed)) > 1
    ]
    if others := [name for name in live if name not in manifests]:
        notes.append(f"Deployed earlier, and still served: {abridge(others)}.")
    notes += notes_on_strangers(built, manifests, "left out")
    models = deployed_models(manifests, before, versions, "updated")
    return DeployReport(destination=str(place.remote), deployment=number, models=models, notes=notes)
