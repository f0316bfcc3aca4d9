"""Splits a request into rows and reads their values, and joins the rows of an answer into tensors."""

import base64
import binascii
from collections.abc import Sequence
from typing import Any

import numpy as np

from .interfaces import Array, Arrays, BadRequest, Row

MAX_TEXT_BYTES = 2**20
LISTS = ("stop_words",)  # the inputs with several values in a row
ON_REQUEST = ("num_input_tokens", "num_output_tokens")  # outputs that are sent only for return_NAME


def rows_of(request: Arrays) -> list[Row]:
    columns = {name: (array if name in LISTS else array[:, 0]).tolist() for name, array in request.items()}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def text_in(row: Row, name: str) -> str:
    """Returns an input as text. It is empty if the request lacks it."""
    return as_text(name, row.get(name, b""))


def as_text(name: str, content: bytes) -> str:
    if len(content) > MAX_TEXT_BYTES:
        raise BadRequest(f"{name} has {len(content)} bytes, and the limit is {MAX_TEXT_BYTES}")
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        raise BadRequest(f"{name} is not UTF-8: {error.reason} at byte {error.start}") from None


def file_in(row: Row, name: str, max_bytes: int) -> bytes:
    """Returns a file's bytes. JSON cannot hold those, so they may come as a data URL."""
    content: bytes = row[name]
    if content.startswith(b"data:"):
        _, marker, encoded = content.partition(b";base64,")
        if not marker:
            raise BadRequest(f"{name} is a data URL that is not base64: it lacks ';base64,'")
        try:
            content = base64.b64decode(encoded)
        except binascii.Error as error:
            raise BadRequest(f"{name} is a data URL that is not base64: {error}") from None
    if len(content) > max_bytes:
        raise BadRequest(f"{name} has {len(content)} bytes, and the limit is {max_bytes}")
    return content


def as_tensors(answers: Sequence[Row], request: Arrays) -> dict[str, Array]:
    """Stacks the outputs of a request's rows: texts as bytes, counts as int32, and all else as float32."""
    unwanted = [name for name in ON_REQUEST if not np.any(request.get(f"return_{name}", False))]
    tensors = {}
    for name in [name for name in answers[0] if name not in unwanted]:
        rows = [_as_row(answer[name]) for answer in answers]
        if len({row.shape for row in rows}) > 1:
            raise BadRequest(f"the rows of one request must ask for the same size of {name}")
        tensors[name] = np.stack(rows)
    return tensors


def _as_row(value: Any) -> Array:
    if isinstance(value, str):
        return np.array([value.encode()], object)
    return np.asarray(value, np.int32 if isinstance(value, int) else np.float32).reshape(-1)
