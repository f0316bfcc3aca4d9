"""Checks and notes about the models that are already in the repository."""

import os
from collections.abc import Collection, Mapping, Sequence

from triton_builder.core.errors import CheckError, InputError, MachineError, abridge
from triton_builder.core.gpu import Target
from triton_builder.core.manifest import HISTORY, MANIFEST, Manifest, inner_of
from triton_builder.serving.repository.owners import Owners
from triton_builder.serving.repository.publish import Repository
from triton_builder.system.digests import Digests
from triton_builder.system.files import files_under


def whole_models(repository: Repository, digests: Digests) -> dict[str, Manifest]:
    """Returns the published manifests, after verifying that the models' files are unchanged since the build."""
    manifests = repository.manifests()
    if not manifests:
        _refuse_destination(repository)
        raise InputError(
            f"{repository.root} holds no model that triton-builder wrote", "Run triton-builder build first."
        )
    for name, manifest in manifests.items():
        if altered := manifest.altered_files(repository.root / name, digests.file):
            raise CheckError(f"{name}: changed or missing since it was built: {abridge(altered)}", "Build it again.")
    return manifests


def _refuse_destination(repository: Repository) -> None:
    if (repository.root / HISTORY).exists():
        raise InputError(
            f"{repository.root} is a place that deploy writes, not one that build does",
            "Name the repository that was built; validate and bench reach a running server with --url.",
        )


def require_target(manifests: Mapping[str, Manifest], target: Target) -> None:
    for name, manifest in manifests.items():
        if target != "auto" and manifest.target != target:
            raise InputError(f"{name} was built for the {manifest.target}", f"Build again with --target {target}.")
        if manifest.fell_back and target != "cpu":
            raise InputError(
                f"{name} should be a TensorRT plan, but no GPU was found when it was built, so it is an ONNX graph",
                "Build on a GPU, or pass --target cpu if it is to be served on CPUs.",
            )


def with_needs(manifests: Mapping[str, Manifest], names: Sequence[str]) -> dict[str, Manifest]:
    """Returns the named models and all the models that they depend on."""
    found = {name: manifests[name] for name in names if name in manifests}
    needs = [need for manifest in found.values() for need in manifest.needs]
    rest = {name: manifest for name, manifest in manifests.items() if name not in found}  # so that a circle ends
    return (with_needs(rest, needs) if needs else {}) | found


def replaceable(repository: Repository, names: Sequence[str], *, may_drop_plans: bool) -> dict[str, Manifest]:
    """Returns the published manifests, after checking that the models in `names` may be replaced."""
    published = repository.manifests()
    for name in names:
        if name not in published and os.path.lexists(repository.root / name):
            _refuse_destination(repository)
            raise InputError(
                f"{repository.root / name} was not written by triton-builder, so it will not be replaced",
                "Move it out of the repository, or give the model another name.",
            )
        holders = [published[one] for one in (name, inner_of(name, "tensorrt")) if one in published]
        if any(holder.serves_plan for holder in holders) and not may_drop_plans:
            raise MachineError(
                f"{name} is published as a plan for a GPU, and no GPU answers on this machine",
                "Check the driver with nvidia-smi. To replace the plan with its CPU stand-in, pass --target cpu.",
            )
    return published


def keep_every_gpu_served(published: Mapping[str, Manifest], names: Sequence[str], left_out: Collection[str]) -> None:
    """Raises if a build with --gpu would drop the published plans of other GPU types."""
    for name in names:
        plans = published[name].plans if name in published else []
        if lost := [plan.gpu_type for plan in plans if plan.level != "compiled" and plan.gpu_type in left_out]:
            raise InputError(
                f"{name} is published with a plan for {lost[0]}, which this build leaves out",
                "Build for every type, or publish elsewhere with --repository.",
            )


def keep_dependants_working(published: Mapping[str, Manifest], staged: Mapping[str, Manifest]) -> None:
    """An ensemble or a Python model that is not being rebuilt must still fit the models that it needs."""
    for name, manifest in published.items():
        if name in staged:
            continue
        for step in manifest.needs:
            old, new = published.get(step), staged.get(step)
            if old and new and (old.contract.tensors, old.max_batch_size) != (new.contract.tensors, new.max_batch_size):
                raise InputError(
                    f"{step}'s signature has changed, and the published {name} relies on the old one",
                    f"Build {name} too, or delete its folder.",
                )


def notes_on_the_rest(
    repository: Repository, in_spec: Collection[str], built: Collection[str], owners: Owners
) -> list[str]:
    notes = []
    published = repository.manifests()
    for name, manifest in published.items():
        if manifest.part_of in published and published[manifest.part_of].part == name:
            continue
        if name not in in_spec:
            if owners.is_own(name):
                notes.append(f"{name} is in the repository but no longer in this spec; delete its folder to retire it.")
            elif not owners.other_spec(name):
                notes.append(f"{name} is in the repository but not in this spec, and is left as it is.")
        elif name not in built and any(step in built for step in manifest.needs):
            notes.append(f"{name} was not built, and may now join new steps with outdated ones: pass --only {name}.")
    return notes + notes_on_strays(repository)


def notes_on_strangers(repository: Repository, manifests: Mapping[str, Manifest], fate: str) -> list[str]:
    strangers = [folder.name for folder in repository.folders() if folder.name not in manifests]
    for name, manifest in manifests.items():
        files = files_under(repository.root / name)
        strangers += [f"{name}/{file}" for file in files if file not in (MANIFEST, *manifest.files)]
    return [f"Not written by triton-builder, so {fate}: {abridge(strangers)}."] if strangers else []


def notes_on_strays(repository: Repository) -> list[str]:
    return [
        f"{folder.name} in the repository is not a model, and Triton does not start with such a folder there."
        for folder in repository.folders()
        if not (folder / "config.pbtxt").exists() and not any(folder.glob("[1-9]*/"))
    ]
