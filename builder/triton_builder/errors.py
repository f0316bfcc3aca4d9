"""The three ways in which a job fails. Each has its own exit status."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class BuilderError(Exception):
    """A failure that the user can act on: `message` gives the place and the cause, `fix` the way out."""

    exit_status = 1

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n{self.fix}".rstrip()


class CheckError(BuilderError):
    """A model could not be exported or served, or gave other answers than PyTorch."""


class InputError(BuilderError):
    """The spec, a checkpoint or an argument is wrong."""

    exit_status = 2


class MachineError(BuilderError):
    """This machine lacks something that the job needs."""

    exit_status = 3


@contextmanager
def at(place: str) -> Iterator[None]:
    """Start the message of any failure inside with the place where it happened."""
    try:
        yield
    except BuilderError as error:
        error.message = f"{place}: {error.message}"
        raise


@contextmanager
def needs_extra(extra: str, who: str) -> Iterator[None]:
    """Around the import of a library that is not installed by default."""
    try:
        yield
    except ImportError as error:
        raise MachineError(
            f"{who} needs the extra '{extra}': {error}", f"pip install 'triton-builder[{extra}]'"
        ) from error


def suggest(wrong: str, available: Iterable[str], limit: int = 40) -> str:
    """The likely meaning of a wrong name, or else the names to choose from."""
    names = list(available)
    if close := difflib.get_close_matches(wrong, names, n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from: {abridge(names, limit)}" if names else "none is defined"


def abridge(names: Iterable[str], limit: int = 8) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
