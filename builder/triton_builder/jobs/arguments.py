"""Checks on the arguments of Python callers, which no command-line parser has seen."""

import typing
from collections.abc import Sequence

from triton_builder.errors import InputError, suggest

ImageRuntime = typing.Literal["auto", "triton", "slim"]


def as_list(values: Sequence[str]) -> list[str]:
    """A string is a sequence too, of letters."""
    return [values] if isinstance(values, str) else list(values)


def require_choice(name: str, value: object, choices: object) -> None:
    if value not in (allowed := typing.get_args(choices)):
        raise InputError(f"{name} cannot be {value!r}; {suggest(str(value), allowed)}")
