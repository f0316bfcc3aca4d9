"""Implements `Remote` for a folder, or for any URL that fsspec knows."""

import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from triton_builder.core.errors import MachineError
from triton_builder.system.storage.remote import Remote

CHUNK = 2**22


class FsspecRemote(Remote):
    """A remote that uses only fsspec's single-file calls, since the others read brackets and stars as patterns."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        with self._reporting():
            if os.path.isabs(url):  # fsspec would read a folder named a::b as a chain of URLs
                self._fs, self._root = fsspec.filesystem("file"), url
            else:
                self._fs, self._root = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)

    def _at(self, path: str) -> str:
        return posixpath.join(self._root, path).rstrip("/")

    def names(self, folder: str) -> list[str]:
        with self._reporting(), suppress(FileNotFoundError):
            paths = [path.rstrip("/") for path in self._fs.ls(self._at(folder), detail=False)]
            return sorted(posixpath.basename(path) for path in paths if path != self._at(folder))  # a file lists itself
        return []

    def size(self, path: str) -> int | None:
        with self._reporting(), suppress(FileNotFoundError):
            return int(self._fs.size(self._at(path)) or 0)
        return None

    def read(self, path: str) -> bytes | None:
        with self._reporting(), suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self._fs.cat_file(self._at(path)))
        return None

    def download(self, path: str, file: Path) -> None:
        with self._reporting():
            self._fs.get_file(self._at(path), str(file))

    def write(self, path: str, content: bytes) -> None:
        with self._appearing(path) as partial:
            self._fs.pipe_file(partial, content)

    def upload(self, file: Path, path: str) -> None:
        with self._appearing(path) as partial:
            self._fs.put_file(str(file), partial)

    def copy(self, source: str, path: str) -> None:
        with (
            self._appearing(path) as partial,
            self._fs.open(partial, "wb") as new,
            self._fs.open(self._at(source)) as old,
        ):
            shutil.copyfileobj(old, new, CHUNK)

    def claim(self, path: str) -> bool:
        with self._reporting():
            self._fs.makedirs(self._root, exist_ok=True)
            with suppress(FileExistsError), self._fs.open(self._at(path), "xb"):
                return True
        return False

    def remove(self, path: str) -> None:
        with self._reporting(), suppress(FileNotFoundError):
            if not self._fs.isdir(self._at(path)):
                self._fs.rm_file(self._at(path))
                return
            for name in self.names(path):
                self.remove(f"{path}/{name}")
            self._fs.rmdir(self._at(path))

    @contextmanager
    def _appearing(self, path: str) -> Iterator[str]:
        """Yields a temporary path, then moves that file to `path`.

        It is at the top level, where Triton ignores files.
        """
        partial = self._at(f".partial-{uuid.uuid4().hex}")
        with self._reporting():
            self._fs.makedirs(self._root, exist_ok=True)
            try:
                yield partial
                self._fs.makedirs(posixpath.dirname(self._at(path)), exist_ok=True)
                self._fs.mv(partial, self._at(path))
            except BaseException:
                with suppress(Exception):
                    self._fs.rm_file(partial)
                raise

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except MachineError:
            raise
        except Exception as error:  # each of fsspec's back ends has its own exceptions
            cause = self.masked(str(error))
            raise MachineError(f"{self} cannot be used: {type(error).__name__}: {cause}") from error
