"""What of a published model goes into a serving image: its layer, and its labels."""

import json
from collections.abc import Mapping
from pathlib import Path

from triton_builder.cache.store import CASES
from triton_builder.repository.manifest import Manifest


def layer_members(folder: Path, manifest: Manifest) -> dict[str, Path | None]:
    """Only what Triton loads. The manifest stays out too, so validating again does not make a new layer."""
    version = f"{manifest.version}"
    unused = {CASES, f"{version}/.keep"}
    if manifest.plan and manifest.platform != "tensorrt_plan":
        unused.add(f"{version}/{manifest.plan.file}")
    files = {f"models/{manifest.name}/{file}": folder / file for file in manifest.files if file not in unused}
    return {f"models/{manifest.name}/{version}": None, **files}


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
