"""Defines the file layout of a deployed version.

    NAME/7/...                    the files that Triton loads
    NAME/7/triton-builder/        the config, the manifest and the cases as they were built
    NAME/warmup/DIGEST.bin        warm-up inputs, shared by the versions that have the same
    NAME/initial_state/...        likewise, what a sequence starts with
    NAME/labels.*.txt             likewise, an output's labels

Triton reloads the served version when anything changes in NAME/ other than a numbered folder, so a new version writes
nothing else there unless its warm-up inputs are new.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from triton_builder.core.manifest import MANIFEST, Manifest
from triton_builder.release.layers import served_files
from triton_builder.system.cache.store import CASES, INITIAL_STATE, LABELS

CONFIG, RECORDS, WARMUP = "config.pbtxt", "triton-builder", "warmup"


@dataclass(frozen=True)
class Version:
    manifest: Manifest
    number: int
    manifest_path: str
    paths: Mapping[str, str]  # from each file's name in the built model to its path at the destination

    @classmethod
    def of(cls, manifest: Manifest, number: int) -> Self:
        paths = {file: f"{manifest.name}/{_inside(manifest, number, file)}" for file in served_files(manifest)}
        return cls(manifest, number, manifest_path(manifest.name, number), paths)

    @property
    def cases_path(self) -> str:
        """Not among `paths`, since a version is whole without it."""
        return f"{self.manifest.name}/{self.number}/{RECORDS}/{CASES}"

    @property
    def shared_paths(self) -> list[str]:
        """The paths that other versions may use too."""
        return [
            path for file, path in self.paths.items() if file.startswith((f"{WARMUP}/", f"{INITIAL_STATE}/", LABELS))
        ]


def manifest_path(name: str, number: int) -> str:
    return f"{name}/{number}/{RECORDS}/{MANIFEST}"


def _inside(manifest: Manifest, number: int, file: str) -> str:
    folder, _, rest = file.partition("/")
    if file == CONFIG:
        return f"{number}/{RECORDS}/{CONFIG}"
    if folder == INITIAL_STATE or file.startswith(LABELS):
        return file
    if folder == WARMUP:
        return f"{WARMUP}/{manifest.files[file][:32]}.bin"
    return f"{number}/{rest}"
