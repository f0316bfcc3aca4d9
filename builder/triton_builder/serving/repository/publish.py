"""Publishing: models are staged beside the repository, then exchanged one by one under a journal."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from triton_builder.core.errors import InputError
from triton_builder.core.manifest import MANIFEST, Manifest
from triton_builder.serving.repository.exchange import exchange
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.system.files import files_under, flush, write_atomically

log = logging.getLogger(__name__)


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        # Beside the root: Triton takes every folder inside for a model, and a rename cannot leave a file system.
        self.workspace = self.root.parent / f".{self.root.name}.staging"
        self._journal = self.workspace / "journal.json"
        self.staged = self.workspace / "models"

    def manifests(self) -> dict[str, Manifest]:
        """Returns the manifests of this tool's models: plain ones, then those that call others, then ensembles."""
        found = {folder.name: manifest for folder in self.folders() if (manifest := read_manifest(folder))}
        return dict(sorted(found.items(), key=lambda item: (bool(item[1].steps), bool(item[1].calls))))

    def folders(self) -> list[Path]:
        return sorted(path for path in self.root.glob("*") if path.is_dir())

    def open(self) -> None:
        """Opens the repository for reading: checks that it exists, and completes an interrupted publish."""
        if self._journal.exists():
            with self.locked():
                pass
        if self.root.is_file():
            raise InputError(f"{self.root} is not a folder", "Name the repository, such as model_repository.")
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a folder", "Build it first: triton-builder build.")
        if (self.root / "config.pbtxt").exists():
            raise InputError(f"{self.root} is one model, not a repository", f"Name its parent, {self.root.parent}.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"the repository {self.root} is a file", "Choose a folder with --repository.")
        self.workspace.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.workspace / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("waiting for another build of %s", self.root)
            lock.acquire()
        try:
            (self.workspace / ".gitignore").write_text("*\n")
            self._finish()
            self._require_one_mount()
            yield
        finally:
            if not self._journal.exists():
                shutil.rmtree(self.staged, ignore_errors=True)
            lock.release()

    def keep_users_files(self, published: Manifest) -> None:
        """Copies the user's own files from a published model's folder to the staged one."""
        old, new = self.root / published.name, self.staged / published.name
        ours = {old / MANIFEST, *(old / file for file in published.files)}
        ours |= {folder for file in ours for folder in file.parents}
        for path in sorted(set(old.rglob("*")) - ours):
            twin = new / path.relative_to(old)
            if path.is_dir() and not path.is_symlink():
                twin.mkdir(parents=True, exist_ok=True)
            elif os.path.lexists(twin):
                raise InputError(
                    f"{path} was not written by triton-builder, which now needs that name", "Move it away."
                )
            else:
                twin.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, twin, follow_symlinks=False)

    def publish(self, names: Sequence[str]) -> None:
        for name in names:
            for path in (*(self.staged / name).rglob("*"), self.staged / name):
                if not path.is_symlink():
                    flush(path)
        # A folder keeps its inode when it moves, which tells a later command how far the exchange got.
        inodes = {name: (self.staged / name).stat().st_ino for name in names}
        write_atomically(self._journal, json.dumps(inodes).encode())
        self._finish()

    def remove_unused_parts(self) -> None:
        """Deletes inner models that a change of format has left unused, unless they hold a user's file."""
        manifests = self.manifests()
        for name, manifest in manifests.items():
            front = manifests.get(manifest.part_of or "")
            if front and front.part != name and files_under(self.root / name).keys() <= {MANIFEST, *manifest.files}:
                self.staged.mkdir(exist_ok=True)
                (self.root / name).rename(self.staged / name)  # in one step; the staging folder is emptied later

    def _finish(self) -> None:
        if self._journal.exists():
            self.root.mkdir(exist_ok=True)
            for name, inode in json.loads(self._journal.read_bytes()).items():
                if (self.staged / name).exists() and (self.staged / name).stat().st_ino == inode:
                    self._move_in(name)
            flush(self.root)
            self._journal.unlink()
        shutil.rmtree(self.staged, ignore_errors=True)

    def _move_in(self, name: str) -> None:
        new, old = self.staged / name, self.root / name
        if os.path.lexists(old):
            if exchange(new, old):
                return
            old.rename(self.staged / f".{name}.replaced")
        new.rename(old)

    def _require_one_mount(self) -> None:
        if self.root.exists() and _mount_of(self.root) != _mount_of(self.workspace):
            raise InputError(
                f"{self.root} is a mount point, so models cannot be staged beside it and moved in atomically",
                "Mount its parent instead, or choose a folder inside it with --repository.",
            )


def _mount_of(folder: Path) -> object:
    """Identifies a folder's mount by device and, on Linux, mount id: a bind mount shares its source's device."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        info = Path(f"/proc/self/fdinfo/{descriptor}")
        lines = info.read_text().splitlines() if info.exists() else []
        return os.fstat(descriptor).st_dev, [line for line in lines if line.startswith("mnt_id")]
    finally:
        os.close(descriptor)
