"""Writes reproducible tar archives, which depend only on the names and contents of their files."""

import io
import os
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

Members = Mapping[str, Path | bytes | None]  # None makes an empty folder
END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE


def write_archive(file: IO[bytes], members: Members) -> int:
    """Returns the archive's length with its end marker, and without the padding after that."""
    folders = {str(parent): None for name in members for parent in PurePosixPath(name).parents[:-1]}
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in sorted({**members, **folders}.items()):
            info = tarfile.TarInfo(name)  # owned by root, dated 1970
            if content is None:
                info.type, info.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(info)
                continue
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
                info.size, info.mode = source.seek(0, os.SEEK_END), 0o644
                source.seek(0)
                archive.addfile(info, source)
        return file.tell() + END_MARKER_BYTES


@contextmanager
def archived(members: Members) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        # Podman stops reading at the end marker, and now and then fails with a broken pipe if more is sent.
        file.truncate(write_archive(file, members))
        file.seek(0)
        yield file


def members_of(root: Path) -> dict[str, Path | None]:
    """Returns a folder's whole tree as archive members, following symbolic links."""
    members: dict[str, Path | None] = {}
    for parent, folders, files in os.walk(root, followlinks=True):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_dir() or path.is_file():
                members[path.relative_to(root).as_posix()] = path if path.is_file() else None
    return members
