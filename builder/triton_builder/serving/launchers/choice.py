"""Chooses how Triton is launched."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

from triton_builder.core.errors import InputError
from triton_builder.core.manifest import Manifest
from triton_builder.core.releases import DEFAULT_RELEASE, Release, find_release
from triton_builder.serving.launchers.base import Launcher
from triton_builder.serving.launchers.embedded import Embedded

ServerChoice = Literal["auto", "docker", "embedded"]


def choose_launcher(choice: ServerChoice, cache: Path, release: Release, *, image: str | None, gpus: bool) -> Launcher:
    if choice == "embedded":
        if image:
            raise InputError("--image goes with --server docker, not with the embedded server")
        return Embedded(cache)
    # Imported here: the docker SDK is slow to import.
    from triton_builder.serving.launchers.container import InContainer
    from triton_builder.system.containers.engine import connect, find_engine
    from triton_builder.system.containers.images import find_image

    if choice == "docker" or image:
        return InContainer(connect(), image or release.server_image, gpus=gpus)
    # A laptop must not start a pull of many gigabytes unasked.
    if (engine := find_engine()) and (gpus or find_image(engine, release.server_image)):
        return InContainer(engine, release.server_image, gpus=gpus)
    return Embedded(cache)


def launcher_for(manifests: Collection[Manifest], choice: ServerChoice, cache: Path, image: str | None) -> Launcher:
    return choose_launcher(choice, cache, release_of(manifests), image=image, gpus=built_for_gpu(manifests))


def release_of(manifests: Collection[Manifest]) -> Release:
    return find_release(max((manifest.triton for manifest in manifests), default=DEFAULT_RELEASE))


def built_for_gpu(manifests: Collection[Manifest]) -> bool:
    return any(manifest.target == "gpu" for manifest in manifests)
