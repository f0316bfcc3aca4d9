"""Reads the file in a request."""

import base64
import binascii

from .interfaces import BadRequest


def file_in(name: str, content: bytes, most_bytes: int) -> bytes:
    """Returns a file's bytes. JSON cannot hold those, so they may come as a data URL."""
    if content.startswith(b"data:"):
        try:
            content = base64.b64decode(content.partition(b";base64,")[2])
        except binascii.Error as error:
            raise BadRequest(f"{name} is a data URL that is not base64: {error}") from None
    if len(content) > most_bytes:
        raise BadRequest(f"{name} has {len(content)} bytes, and the limit is {most_bytes}")
    return content
