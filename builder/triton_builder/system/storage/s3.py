"""Accesses s3://BUCKET/PREFIX for checkpoints, the shared cache and deployments. An object appears only when whole."""

import posixpath
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError
from s3transfer.exceptions import RetriesExceededError
from s3transfer.manager import TransferManager

from triton_builder.core.s3_settings import S3
from triton_builder.system.storage.remote import Remote
from triton_builder.system.storage.s3_client import Unreachable, bucket_and_key, connect, reporting, status_of
from triton_builder.system.storage.store import names_in

CHUNK = 2**20


class S3Remote(Remote):
    def __init__(self, url: str, settings: S3, base: Path = Path()) -> None:
        """`base` is the folder that a relative path to credentials starts from."""
        super().__init__(url)
        self._bucket, self._prefix = bucket_and_key(url)
        self._client = connect(settings, base)
        self.endpoint: str = self._client.meta.endpoint_url

    def _key(self, path: str) -> str:
        return posixpath.join(self._prefix, path).rstrip("/")

    def _call(self, method: str, path: str, *, expected: tuple[int, ...] = (), **arguments: object) -> Any:
        """Calls a method of the S3 client on an object. Returns None if it fails with an `expected` status."""
        with reporting(self._client, f"{self}/{path}"):
            try:
                answer = getattr(self._client, method)(Bucket=self._bucket, Key=self._key(path), **arguments)
                return answer["Body"].read() if "Body" in answer else answer
            except ClientError as error:
                if status_of(error) not in expected:
                    raise
        return None

    def listing(self, folder: str) -> list[str]:
        """Lists a folder like `names`, but with a slash after each sub-folder."""
        key = self._key(folder)
        with reporting(self._client, f"{self}/{folder}".rstrip("/")):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=f"{key}/" if key else "", Delimiter="/"
            )
            return names_in(key, filter(None, pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")))

    def names(self, folder: str) -> list[str]:
        return [name.rstrip("/") for name in self.listing(folder)]

    def head(self, path: str, **arguments: Any) -> Any:
        """Returns an object's metadata, or None if there is no such object."""
        return self._call("head_object", path, expected=(404,), **arguments)

    def size(self, path: str) -> int | None:
        return None if (head := self.head(path)) is None else int(head["ContentLength"])

    def chunks(self, path: str, start: int, etag: str) -> Iterator[bytes]:
        """Streams the version of an object that has this ETag, from byte `start` on."""
        with reporting(self._client, f"{self}/{path}"):
            answer = self._client.get_object(
                Bucket=self._bucket, Key=self._key(path), Range=f"bytes={start}-", IfMatch=etag
            )
            with closing(answer["Body"]) as body:
                yield from body.iter_chunks(CHUNK)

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
        """Yields a transfer manager, which moves large files in several parts at a time."""
        try:
            with reporting(self._client, str(self)), TransferManager(self._client) as transfers:
                yield transfers
        except RetriesExceededError as error:
            raise Unreachable(f"a download from {self} keeps breaking off") from error
