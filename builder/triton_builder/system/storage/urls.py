"""Opens the `Remote` for a URL or a folder."""

import os
import re

from triton_builder.core.errors import InputError, needs_extra
from triton_builder.core.s3_settings import S3
from triton_builder.system.storage.remote import Remote


def open_remote(url: str, s3: S3 | None = None) -> Remote:
    if scheme := re.match(r"([a-z][a-z0-9]+):/(?!/)", url):
        raise InputError(f"a URL lacks a slash after {scheme[0]}", f"Write {scheme[1]}://, or ./ before a folder.")
    if url.startswith("s3://"):
        # Not through s3fs, which works with only a few old versions of botocore.
        with needs_extra("s3", "an s3:// URL"):
            from triton_builder.system.storage.s3 import S3Remote
        return S3Remote(url.rstrip("/"), s3 or S3())
    from triton_builder.system.storage.remote_fsspec import FsspecRemote

    if url.startswith("file://") and "::" in url:
        url = url.removeprefix("file://")
    return FsspecRemote(url if "://" in url else os.path.abspath(os.path.expanduser(url)))
