"""Reads manifest.json."""

import json
from pathlib import Path

from triton_builder.core.errors import InputError
from triton_builder.core.manifest import FORMAT_VERSION, MANIFEST, Manifest
from triton_builder.serving.repository.footprint import request_bytes, shared_memory_bytes


def read_manifest(folder: Path) -> Manifest | None:
    """Returns a model folder's manifest, or None if this tool did not write the folder."""
    try:
        content = (folder / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    manifest = parse_manifest(content, str(folder / MANIFEST))
    return manifest if manifest and manifest.name == folder.name else None  # a renamed copy is the user's


def parse_manifest(content: bytes, place: str) -> Manifest | None:
    try:
        fields = json.loads(content)
        if not isinstance(fields, dict) or not {"format_version", "fingerprint"} <= fields.keys():
            return None
        if fields["format_version"] != FORMAT_VERSION:
            raise InputError(f"{place} has format {fields['format_version']}", "Upgrade triton-builder.")
        return _migrated(Manifest.model_validate(fields))
    except ValueError as error:
        raise InputError(f"{place} is damaged", "Move its folder out of the repository, and build again.") from error


def _migrated(manifest: Manifest) -> Manifest:
    """Works out the fields that an earlier release did not write."""
    if "request_bytes" in manifest.model_fields_set:
        return manifest
    sizes = {"request_bytes": request_bytes(manifest), "shared_memory_bytes": shared_memory_bytes(manifest)}
    return manifest.model_copy(update=sizes)
