"""Finds the versions at a destination, and migrates those in the first release's layout as it reads them.

That layout had NAME/manifest.7.json, NAME/config.7.pbtxt and NAME/warmup/7.FILE. The files stay where they are, since
Triton would reload a live model if they moved.
"""

import dataclasses
import re

from triton_builder.core.errors import InputError
from triton_builder.core.manifest import Manifest
from triton_builder.release.deployment.versions import CONFIG, WARMUP, Version, manifest_path
from triton_builder.serving.repository.manifest_file import parse_manifest
from triton_builder.system.storage.remote import Remote

NUMBER = re.compile(r"^\d+$|(?<=^manifest\.)\d+(?=\.json$)")


def version_numbers(remote: Remote, name: str) -> list[int]:
    return sorted({int(found[0]) for entry in remote.names(name) if (found := NUMBER.search(entry))})


def read_version(remote: Remote, name: str, number: int) -> Version | None:
    if manifest := _read_manifest(remote, manifest_path(name, number)):
        return Version.of(manifest, number)
    first_path = f"{name}/manifest.{number}.json"
    if manifest := _read_manifest(remote, first_path):
        return _in_first_layout(Version.of(manifest, number), first_path)
    return None


def _in_first_layout(version: Version, path_of_manifest: str) -> Version:
    name, number, paths = version.manifest.name, version.number, dict(version.paths)
    paths[CONFIG] = f"{name}/config.{number}.pbtxt"
    for file in paths:
        folder, _, rest = file.partition("/")
        if folder == WARMUP:
            paths[file] = f"{name}/{WARMUP}/{number}.{rest}"
    return dataclasses.replace(version, manifest_path=path_of_manifest, paths=paths)


def _read_manifest(remote: Remote, path: str) -> Manifest | None:
    if (content := remote.read(path)) is None:
        return None
    if (manifest := parse_manifest(content, f"{remote}/{path}")) is None:
        raise InputError(f"{remote}/{path} is not a manifest")
    return manifest
