"""Defines the file layout of a deployed version.

    NAME/7/...                    the files that Triton loads
    NAME/7/triton-builder/        the config and the manifest as they were built, for a rollback
    NAME/warmup/DIGEST.bin        warm-up inputs, shared by the versions that have the same
    NAME/initial_state/...        likewise, what a sequence starts with
    NAME/labels.*.txt             likewise, an output's labels

Triton reloads the served version when anything changes in NAME/ other than a numbered folder, so a new version writes
nothing else there unless its warm-up inputs are new. Earlier releases wrote NAME/config.7.pbtxt, NAME/manifest.7.json
and NAME/warmup/7.*, and those are still read.
"""

from dataclasses import dataclass

from triton_builder.core.manifest import MANIFEST, Manifest
from triton_builder.release.layers import served_files
from triton_builder.system.cache.store import INITIAL_STATE, LABELS

CONFIG, RECORDS, WARMUP = "config.pbtxt", "triton-builder", "warmup"


def manifest_path(name: str, number: int, *, old_layout: bool = False) -> str:
    return f"{name}/manifest.{number}.json" if old_layout else f"{name}/{number}/{RECORDS}/{MANIFEST}"


@dataclass(frozen=True)
class Version:
    manifest: Manifest
    number: int
    old_layout: bool = False

    @property
    def manifest_path(self) -> str:
        return manifest_path(self.manifest.name, self.number, old_layout=self.old_layout)

    @property
    def paths(self) -> dict[str, str]:
        """Maps each file's name in the built model to its path at the destination."""
        return {file: f"{self.manifest.name}/{self._inside(file)}" for file in served_files(self.manifest)}

    @property
    def shared_paths(self) -> list[str]:
        """The paths that other versions may use too."""
        return [
            path for file, path in self.paths.items() if file.startswith((f"{WARMUP}/", f"{INITIAL_STATE}/", LABELS))
        ]

    def _inside(self, file: str) -> str:
        folder, _, rest = file.partition("/")
        if file == CONFIG:
            return f"config.{self.number}.pbtxt" if self.old_layout else f"{self.number}/{RECORDS}/{CONFIG}"
        if folder == INITIAL_STATE or file.startswith(LABELS):
            return file
        if folder == WARMUP:
            return (
                f"{WARMUP}/{self.number}.{rest}"
                if self.old_layout
                else f"{WARMUP}/{self.manifest.files[file][:32]}.bin"
            )
        return f"{self.number}/{rest}"
