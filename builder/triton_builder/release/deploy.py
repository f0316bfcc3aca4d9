"""Publishes a built repository to a place that servers poll."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from triton_builder.core.arguments import require_choice
from triton_builder.core.errors import InputError, abridge, machine_errors
from triton_builder.core.gpu import Target
from triton_builder.core.manifest import Manifest
from triton_builder.core.s3_settings import s3_settings
from triton_builder.release.comparison import contracts
from triton_builder.release.comparison.answers import is_embedding
from triton_builder.release.comparison.results import OutputChange
from triton_builder.release.deployment.answers import changed_answers, require_same_embeddings, why_embeddings_move
from triton_builder.release.deployment.destination import Destination, Live
from triton_builder.release.deployment.history import History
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
    take_over: bool = False,
    dry_run: bool = False,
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
    with nullcontext(place.read_history()) if dry_run else place.locked() as history:
        live = place.survey(manifests, take_over=take_over)
        changed = [
            name for name, one in manifests.items() if name not in live or live[name].manifest.files != one.files
        ]
        replaced = {name: live[name] for name in changed if name in live}
        answers = {
            name: changed_answers(place, old, manifests[name], built.root / name) if old.is_managed else []
            for name, old in replaced.items()
        }
        notes = _require_safe(live, manifests, answers, force=force or dry_run)
        before = {name: model.version for name, model in live.items()}
        if dry_run:
            versions = before | {
                name: max(place.next_version(manifests[name]), before.get(name, 0) + 1) for name in changed
            }
            number = None
        else:
            history = _taken_over(place, history, live)
            history.begin(place.remote)
            versions = before | {
                name: place.add_version(built.root / name, manifests[name], is_first=name not in live)
                for name in changed
            }
            if whole_models(built, Cache(cache_folder()).digests) != manifests:
                raise InputError(
                    f"{built.root} was built again during the upload, so nothing was switched", "Deploy again."
                )
            switch(place, live, manifests, versions)
            number = history.record(place.remote, versions)
    if dry_run and notes and not force:
        notes.append("So a real deployment needs --force.")
    notes += [
        f"{name}: {change}."
        for name, old in replaced.items()
        if old.manifest.hand_written  # its config has set no limits, so no guard above can know what clients send
        for change in contracts.changes(old.manifest, manifests[name])
    ]
    if uncompared := [name for name in replaced if not answers[name] and not manifests[name].part_of]:
        notes.append(f"No recorded request shows how the answers of {abridge(uncompared)} change; diff does.")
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
    models = [
        model.model_copy(update={"answers": answers.get(model.name, [])})
        for model in deployed_models(manifests, before, versions, "updated")
    ]
    return DeployReport(destination=str(place.remote), deployment=number, models=models, notes=notes)


def _require_safe(
    live: Mapping[str, Live], coming: Mapping[str, Manifest], answers: Mapping[str, list[OutputChange]], *, force: bool
) -> list[str]:
    """Returns notes on what `force` has let through."""
    # Two versions of a task share more recorded requests than their models do, so it stands in for its model.
    compared = [name for name, changes in answers.items() if any(is_embedding(change.name) for change in changes)]
    vouched_for = {need for name in compared if coming[name].task for need in coming[name].needs}
    reasons = [
        why_embeddings_move(live[name].manifest, coming[name], changes)
        for name, changes in answers.items()
        if changes or name not in vouched_for
    ]
    return require_same_embeddings(list(filter(None, reasons)), force=force) + require_seamless(
        live, coming, force=force
    )


def _taken_over(place: Destination, history: History, live: Mapping[str, Live]) -> History:
    """Records the hand-written models as a deployment of their own, for `rollback` to return to."""
    if all(model.is_managed for model in live.values()):
        return history
    history.record(place.remote, {name: model.version for name, model in live.items()})
    for model in [model for model in live.values() if not model.is_managed]:
        place.take_over(model)
    return place.read_history()
