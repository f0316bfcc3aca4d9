"""Selects the files of a published model that go to a server, and makes its image layer and labels."""

import json
from collections.abc import Mapping
from pathlib import Path

from triton_builder.core.manifest import Manifest
from triton_builder.system.cache.store import CASES


def served_files(manifest: Manifest) -> list[str]:
    """Returns the files that Triton loads. The manifest is left out, so that validating again makes no new layer."""
    unused = {CASES, *(f"{manifest.version}/{plan.file}" for plan in manifest.plans if manifest.has_stand_in)}
    return [file for file in manifest.files if file not in unused]


def layer_members(folder: Path, manifest: Manifest) -> dict[str, Path | None]:
    kept = [file for file in served_files(manifest) if file != f"{manifest.version}/.keep"]
    files = {f"models/{manifest.name}/{file}": folder / file for file in kept}
    return {f"models/{manifest.name}/{manifest.version}": None, **files}


def image_labels(manifests: Mapping[str, Manifest], title: str, version: str, base: str) -> dict[str, str]:
    described = {"version", "format", "precision", "platform", "target", "triton", "gpu", "weights", "fingerprint"}
    return {
        "org.opencontainers.image.title": title,
        "org.opencontainers.image.version": version,
        "org.opencontainers.image.description": f"Triton serving {', '.join(manifests)}",
        "org.opencontainers.image.base.name": base,
    } | {
        f"triton-builder.model.{name}": json.dumps(manifest.model_dump(include=described, exclude_none=True))
        for name, manifest in manifests.items()
    }
