"""Reads CSV, TSV, JSON and JSON Lines as records, and finds the column that holds a task's text or file."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from triton_builder.core.errors import InputError, abridge

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
DELIMITERS = ",;\t|"  # a spreadsheet saves CSV with the one of its region
TITLE_LINES = 20  # that may stand above the header
MAX_CELL = 2**24
HOW_TO_CHOOSE = "Name the column with --column, or in a spec with calibration_column."

Record = dict[str, object]


def records_in(file: TextIO, suffix: str, columns: Sequence[str]) -> Iterator[tuple[str, Record]]:
    """Yields each record's place, and its values by `plain` name.

    `columns` are the names that a header may have for the texts. Bare texts and a lone column get the first of them.
    """
    if suffix in (".csv", ".tsv"):
        return _delimited(file, "\t" if suffix == ".tsv" else DELIMITERS, columns)
    values = _json_items(file) if suffix == ".json" else _json_lines(file)
    return ((place, _json_record(place, value, columns[0])) for place, value in values)


def plain(name: str) -> str:
    return name.strip().lower()


def _delimited(file: TextIO, delimiters: str, columns: Sequence[str]) -> Iterator[tuple[str, Record]]:
    csv.field_size_limit(MAX_CELL)
    column = columns[0]
    head = list(itertools.islice(file, TITLE_LINES))
    skipped, delimiter = _find_header(head, delimiters, columns)
    reader = csv.reader(itertools.chain(head[skipped:], file), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [plain(name) for name in next(reader, [])]
        if header.count(column) > 1:
            raise InputError(f"two of its columns are named '{column}'", "Rename one.")
        names = header if set(columns) & set(header) else [column]
        for cells in reader:
            place = f"line {skipped + reader.line_num}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{place} has {len(cells)} cells, and the header has {len(names)}",
                    f"Put quotes around a text that holds {delimiter!r}. A file of bare lines ends in .txt.",
                )
            if record := {name: cell for name, cell in zip(names, cells, strict=False) if cell.strip()}:
                yield place, dict(record)
    except csv.Error as error:
        raise InputError(
            f"line {skipped + reader.line_num} has a quote that does not close its cell: {error}",
            'Put a text that begins with " in quotes, and double its own. Or save the texts as JSON Lines.',
        ) from None


def _find_header(lines: Sequence[str], delimiters: str, columns: Sequence[str]) -> tuple[int, str]:
    """Returns the index of the line that names one of the columns, and its delimiter. A lone one may have any name."""
    for index, line in enumerate(lines):
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            if set(columns) & set(map(plain, _cells(line, delimiter))) and _are_titles(lines[:index], line, delimiter):
                return index, delimiter
    index, first = next(((index, line) for index, line in enumerate(lines) if line.strip()), (0, ""))
    names = max((_cells(first, delimiter) for delimiter in delimiters), key=len)
    if len(names) > 1:
        raise no_column(columns[0], names)
    return index, delimiters[0]


def _are_titles(above: Sequence[str], header: str, delimiter: str) -> bool:
    """Otherwise they are rows, and the supposed header is one too, which happens to hold the column's name."""
    widths = [sum(bool(cell.strip()) for cell in _cells(line, delimiter)) for line in (*above, header)]
    is_set_apart = len(above) in (1, 2, 3) and widths[-2] == 0 and widths[-1] == 1
    return is_set_apart or all(width < widths[-1] for width in widths[:-1]) or above[0].startswith("sep=")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])


def _json_items(file: TextIO) -> Iterator[tuple[str, object]]:
    try:
        items = json.load(file)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"it is not JSON: {error}") from None
        file.seek(0)
        return _json_lines(file)  # as `datasets` and pandas write under this suffix
    if not isinstance(items, list):
        raise InputError("it is not a JSON list", "Give a list of texts, or of objects with the task's inputs.")
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _json_lines(file: TextIO) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(file, 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"line {number} is not JSON: {error.msg}") from None


def _json_record(place: str, value: object, column: str) -> Record:
    if isinstance(value, str):
        return {column: value}
    if not isinstance(value, dict):
        raise InputError(f"{place} is neither a text nor a JSON object of inputs")
    return {plain(name): field for name, field in value.items() if field not in (None, "")}


def no_column(column: str, names: Iterable[str]) -> InputError:
    found = abridge([f"'{name.strip()[:40]}'" for name in names])
    return InputError(f"it has no column '{column}', only {found}", HOW_TO_CHOOSE)
