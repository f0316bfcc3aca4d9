"""Small file operations that several parts of the pipeline share."""

import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that readers see the old content or the new, even if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Force a file or a folder's entries onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def files_under(folder: Path, without: str | None = None) -> dict[str, Path]:
    """Returns every file below a folder by its relative path, in a fixed order. `without` names folders to skip."""
    relative = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != without]
        inside = os.path.relpath(parent, folder)
        relative += [name if inside == "." else f"{inside}/{name}" for name in names]
    ordered = sorted(relative, key=lambda name: name.split("/"))
    return {name: path for name in ordered if (path := folder / name).is_file()}


def link_files(files: Mapping[str, Path], folder: Path) -> None:
    """Puts files into a folder under these names, as hard links where the file system has them."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (folder / name).hardlink_to(file)
        except OSError:
            shutil.copyfile(file, folder / name)
