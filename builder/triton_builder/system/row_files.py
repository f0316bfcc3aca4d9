"""Reads the user's own requests for a task: lines of text, JSON lines, or files."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from triton_builder.core.errors import InputError

FILE_INPUTS = ("image", "audio")


def rows_in(data: Path, main: str) -> Iterator[tuple[str, Mapping[str, object]]]:
    """Yields each row's place and its values by input. `main` is the input that a bare line or file is for."""
    if not data.exists():
        raise InputError("it does not exist")
    if data.is_dir():
        files = (file.relative_to(data) for file in sorted(data.rglob("*")) if file.is_file())
        yield from (
            (str(file), {main: data / file}) for file in files if not any(part.startswith(".") for part in file.parts)
        )
    elif main in FILE_INPUTS:
        yield data.name, {main: data}
    else:
        try:
            with data.open(encoding="utf-8-sig") as file:
                for number, line in ((number, line) for number, line in enumerate(file, 1) if line.strip()):
                    is_json = data.suffix.lower() == ".jsonl"
                    yield f"line {number}", _fields(line, number) if is_json else {main: line.rstrip("\n")}
        except UnicodeDecodeError as error:
            raise InputError(f"it is not UTF-8: {error.reason}", "Save it as UTF-8.") from None


def _fields(line: str, number: int) -> dict[str, object]:
    try:
        return {**json.loads(line)}
    except (ValueError, TypeError) as error:
        raise InputError(f"line {number} is not a JSON object of inputs: {error}") from None
