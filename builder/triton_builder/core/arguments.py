"""Checks on the arguments of Python callers, which no command-line parser has seen."""

import math
import os
import re
import typing
from collections.abc import Sequence
from pathlib import Path

from triton_builder.core.errors import InputError, suggest

ImageRuntime = typing.Literal["auto", "triton", "slim"]
PathLike = str | os.PathLike[str]
ManifestKind = typing.Literal["deployment", "kserve"]


def as_list(values: Sequence[str]) -> list[str]:
    """Returns the values as a list. A single string becomes one item, not a list of letters."""
    return [values] if isinstance(values, str) else list(values)


def require_choice(name: str, value: object, choices: object) -> None:
    if value not in (allowed := typing.get_args(choices)):
        raise InputError(f"{name} cannot be {value!r}; {suggest(str(value), allowed)}")


def require_positive(**arguments: Sequence[float]) -> None:
    for name, values in arguments.items():
        for value in [value for value in values if not 0 < value < math.inf]:
            raise InputError(f"{name.replace('_', ' ')} must be above 0, not {value:g}")


def split_url(url: str, *schemes: str) -> tuple[str, str]:
    """Returns the URL's scheme ("" if it has none) and its HOST:PORT."""
    found = re.fullmatch(rf"(?:({'|'.join(schemes)})://)?([\w.\-]+:\d{{1,5}}|\[[\da-fA-F:]+\]:\d{{1,5}})/?", url)
    if not found or int(found[2].rpartition(":")[2]) > 65535:
        raise InputError(f"'{url}' is not the address of a server", "Write HOST:PORT, such as localhost:8001.")
    return found[1] or "", found[2]


def require_file_name(path: Path, suffix: str) -> None:
    """Requires a file name with this suffix, so that a typo cannot overwrite another kind of file."""
    if path.is_dir() or path.suffix.lower() != suffix:
        raise InputError(
            f"{path} is {'a folder' if path.is_dir() else f'not a {suffix} file'}", f"Name a {suffix} file."
        )
