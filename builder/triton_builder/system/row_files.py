"""Reads the user's own requests for a task: lines of text, a table, or files."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from triton_builder.core.errors import InputError, at
from triton_builder.system import tables

FILE_INPUTS = ("image", "audio")
CHAT = "messages"  # it takes the place of a prompt

Rows = Iterator[tuple[str, dict[str, object]]]  # each row's place, and its values by input


@dataclass(frozen=True)
class Data:
    path: Path
    column: str | None = None  # of a table, for the task's main input

    def rows(self, main: str, others: Sequence[str]) -> Rows:
        """`main` is the input that a bare line or file is for. Columns that name no input are left out."""
        if not self.path.is_dir():
            yield from self._rows_of(self.path, main, others)
            return
        for name, file in files_in(self.path).items():
            if main in FILE_INPUTS or file.suffix.lower() not in tables.SUFFIXES:
                yield name, {main: file}
                continue
            with at(name):
                yield from ((f"{name}, {place}", row) for place, row in self._rows_of(file, main, others))

    def _rows_of(self, path: Path, main: str, others: Sequence[str]) -> Rows:
        suffix = path.suffix.lower()
        if not path.exists():
            raise InputError("it does not exist")
        if main in FILE_INPUTS:
            if suffix in tables.SUFFIXES:
                raise InputError(f"it is a table, and the task takes {main}", "Give the folder that holds the files.")
            yield path.name, {main: path}
            return
        if self.column and suffix not in tables.SUFFIXES:
            raise InputError(f"it has no columns, since its name ends in none of {', '.join(tables.SUFFIXES)}")
        try:
            with path.open(encoding="utf-8-sig") as file:
                if suffix in tables.SUFFIXES:
                    yield from self._table_rows(file, suffix, main, others)
                else:
                    for number, line in enumerate(file, 1):
                        if line.strip():
                            yield f"line {number}", {main: line.rstrip("\n")}
        except UnicodeDecodeError as error:
            raise InputError(f"it is not UTF-8: {error.reason}", "Save it as UTF-8.") from None

    def _table_rows(self, file: TextIO, suffix: str, main: str, others: Sequence[str]) -> Rows:
        column = tables.plain(self.column or main)
        columns = [column, CHAT] if CHAT in others else [column]
        seen: dict[str, None] = {}  # the columns, for the error if no record has a text
        has_found = False
        for place, record in tables.records_in(file, suffix, columns):
            row = {name: record[name] for name in others if name in record and name != column}
            if column in record:
                row[main] = record[column]
            if isinstance(row.get(CHAT), list):
                row[CHAT] = json.dumps(row[CHAT])
            if main in row or CHAT in row:
                _require_text(place, column, row.get(main, ""))
                has_found = True
                yield place, row
            else:
                seen |= dict.fromkeys(record)
        if seen and not has_found:
            raise tables.no_column(column, seen)


def data_of(path: str | os.PathLike[str] | None, column: str | None) -> Data | None:
    if column and not path:
        raise InputError("--column goes with --data")
    return Data(Path(path), column) if path else None


def files_in(folder: Path) -> dict[str, Path]:
    """Returns the files by their relative names, without hidden ones."""
    names = (file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file())
    return {str(name): folder / name for name in names if not any(part.startswith(".") for part in name.parts)}


def _require_text(place: str, column: str, value: object) -> None:
    if isinstance(value, dict) or (isinstance(value, list) and not all(isinstance(one, str) for one in value)):
        raise InputError(f"{place}: '{column}' is not a text")
