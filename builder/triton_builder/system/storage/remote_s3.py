"""s3://BUCKET/PREFIX. An object appears only once its upload is complete."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError
from s3transfer.exceptions import RetriesExceededError
from s3transfer.manager import TransferManager

from triton_builder.core.s3_settings import S3
from triton_builder.system.storage.remote import Remote
from triton_builder.system.storage.s3_client import Unreachable, bucket_and_key, connect, names_at, reporting, status_of


class S3Remote(Remote):
    def __init__(self, url: str, settings: S3) -> None:
        super().__init__(url)
        self._bucket, self._prefix = bucket_and_key(url)
        self._client = connect(settings, Path())

    def _key(self, path: str) -> str:
        return posixpath.join(self._prefix, path).rstrip("/")

    def _call(self, method: str, path: str, *, expected: tuple[int, ...] = (), **arguments: object) -> Any:
        """None if the answer has an `expected` status."""
        with reporting(self._client, str(self)):
            try:
                answer = getattr(self._client, method)(Bucket=self._bucket, Key=self._key(path), **arguments)
                return answer["Body"].read() if "Body" in answer else answer
            except ClientError as error:
                if status_of(error) not in expected:
                    raise
        return None

    def names(self, folder: str) -> list[str]:
        with reporting(self._client, str(self)):
            return [name.rstrip("/") for name in names_at(self._client, self._bucket, self._key(folder))]

    def size(self, path: str) -> int | None:
        head = self._call("head_object", path, expected=(404,))
        return None if head is None else int(head["ContentLength"])

    def read(self, path: str) -> bytes | None:
        content: bytes | None = self._call("get_object", path, expected=(404,))
        return content

    def download(self, path: str, file: Path) -> None:
        with self._transfers() as transfers:
            transfers.download(self._bucket, self._key(path), str(file)).result()

    def write(self, path: str, content: bytes) -> None:
        self._call("put_object", path, Body=content)

    def upload(self, file: Path, path: str) -> None:
        with self._transfers() as transfers:
            transfers.upload(str(file), self._bucket, self._key(path)).result()

    def copy(self, source: str, path: str) -> None:
        with self._transfers() as transfers:
            transfers.copy({"Bucket": self._bucket, "Key": self._key(source)}, self._bucket, self._key(path)).result()

    def claim(self, path: str) -> bool:
        return self._call("put_object", path, expected=(409, 412), Body=b"", IfNoneMatch="*") is not None

    def remove(self, path: str) -> None:
        for name in self.names(path):
            self.remove(f"{path}/{name}")
        self._call("delete_object", path)

    @contextmanager
    def _transfers(self) -> Iterator[Any]:
        """Large files go in parts, several at a time."""
        try:
            with reporting(self._client, str(self)), TransferManager(self._client) as transfers:
                yield transfers
        except RetriesExceededError as error:
            raise Unreachable(f"a download from {self} keeps breaking off") from error
