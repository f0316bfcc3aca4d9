"""Splits a request into rows and reads their values, and joins the rows of an answer into tensors."""

import base64
import binascii
import difflib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from .interfaces import Array, Arrays, BadRequest, Row

MAX_ROWS = 256  # in one request; they take their turns in the batch of the model inside
MAX_REQUEST_BYTES, MAX_TEXT_BYTES = 2**25, 2**20  # on its way here, a request is copied about ten times
MAX_IMAGE_REQUEST_BYTES = 2**24  # less, to leave room for their pixels
LISTS = ("stop_words",)  # the inputs with several values in a row
ON_REQUEST = ("num_input_tokens", "num_output_tokens")  # outputs that are sent only for return_NAME
URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def require_known(parameters: Collection[str], inputs: Sequence[str]) -> None:
    """Triton's `generate` route turns a JSON key that is no input into a parameter, and a task reads none."""
    for name in parameters:
        # That route has an id of its own, and a server may forward headers as parameters.
        if name != "id" and not name.lower().startswith(("x-", "traceparent", "tracestate")):
            alike = difflib.get_close_matches(name[:100], inputs, 1)
            hint = f"did you mean '{alike[0]}'?" if alike and alike != [name] else f"it takes {', '.join(inputs)}"
            raise BadRequest(f"this task has no field or parameter {name!r:.100}; {hint}")


def size_of(request: Arrays) -> int:
    return sum(sum(map(len, array.flat)) if array.dtype.kind == "O" else array.nbytes for array in request.values())


def rows_of(request: Arrays) -> list[Row]:
    """An input with one row goes with every row of the others."""
    counts = {name: len(array) for name, array in request.items()}
    rows = max(counts.values(), default=0)
    if not all(counts.values()) or not rows:
        raise BadRequest("the request has no rows")
    if rows > MAX_ROWS:
        raise BadRequest(f"the request has {rows} rows, and the limit is {MAX_ROWS}")
    if not set(counts.values()) <= {1, rows}:
        given = " and ".join(f"{count} of {name}" for name, count in counts.items() if count > 1)
        raise BadRequest(f"the request has {given}; give each input once, or once for every row")
    limit = MAX_IMAGE_REQUEST_BYTES if "image" in request else MAX_REQUEST_BYTES
    if (size := size_of(request)) > limit:
        raise BadRequest(f"the request has {size} bytes, and the limit is {limit}")
    columns = {name: (array if name in LISTS else array[:, 0]).tolist() for name, array in request.items()}
    return [{name: values[index % len(values)] for name, values in columns.items()} for index in range(rows)]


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


def file_in(row: Row, name: str) -> bytes:
    """Returns a file's bytes. JSON cannot hold those, so they may come as a data URL, in either alphabet of base64."""
    content: bytes = row[name]
    if not content.startswith(b"data:"):
        return content
    _, marker, encoded = content.partition(b";base64,")
    if not marker:
        raise BadRequest(f"{name} is a data URL that is not base64: it lacks ';base64,'")
    # Padding is often left out. Any other stray character is an error: skipping it would shift all that follows.
    encoded = encoded.translate(URL_SAFE_TO_STANDARD, delete=b"\r\n")
    try:
        return base64.b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
    except binascii.Error as error:
        raise BadRequest(f"{name} is a data URL that is not base64: {error}") from None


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
