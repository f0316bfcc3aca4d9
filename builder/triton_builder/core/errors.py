"""The three ways in which a job fails. Each has its own exit status."""

import difflib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

DISTRIBUTIONS = {"PIL": "pillow", "cv2": "opencv-python", "skimage": "scikit-image", "sklearn": "scikit-learn"}


class BuilderError(Exception):
    """A failure that the user can act on. `message` says where and why, and `fix` says what to do."""

    exit_status = 1

    def __init__(self, message: str, fix: str = "", *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.code = code  # for a failed check: the measure or the rule that it failed
        self.failures: dict[str, BuilderError] = {}  # by model, after a build that kept going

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


BY_STATUS: dict[int, type[BuilderError]] = {kind.exit_status: kind for kind in (CheckError, InputError, MachineError)}


class Bug(Exception):
    """A fault in this package. It is never reported as a fault of the user's model."""


def combined(failures: Mapping[str, BuilderError], total: int) -> BuilderError:
    """Merges several models' errors into one with the highest exit status. Identical messages appear once."""
    texts = dict.fromkeys(
        f"{error.message}\n  fix: {error.fix}" if error.fix else error.message for error in failures.values()
    )
    status = max(error.exit_status for error in failures.values())
    head = f"{len(failures)} of {total} models failed, so nothing was published: {', '.join(failures)}"
    error = BY_STATUS[status]("\n\n".join([head, *texts]))
    error.failures = dict(failures)
    return error


def unexpected(error: BaseException) -> BuilderError:
    what = error if isinstance(error, Bug) else f"unexpected {type(error).__name__}: {error}"
    return BuilderError(str(what), "This is a bug; --verbose shows where.")


@contextmanager
def at(place: str) -> Iterator[None]:
    """Prefixes the message of any BuilderError raised in the block with `place`."""
    try:
        yield
    except BuilderError as error:
        error.message = f"{place}: {error.message}"
        raise


@contextmanager
def needs_extra(extra: str, who: str) -> Iterator[None]:
    """Turns an ImportError in the block into a MachineError that names the pip extra to install."""
    try:
        yield
    except ImportError as error:
        raise MachineError(
            f"{who} needs the extra '{extra}': {error}", f"pip install 'triton-builder[{extra}]'"
        ) from error


def install_hint(error: BaseException) -> str | None:
    """Returns an install hint if a missing package caused the error, else None."""
    if not isinstance(error, ImportError):
        return None
    if advice := re.search(r"pip3? install (?:-\S+ )*['\"]?(\w[\w.\[\]-]*[\w\]])", str(error)):  # library's hint
        return f"pip install {shlex.quote(advice[1])}"
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        package = DISTRIBUTIONS.get(error.name, error.name)
        return f"pip install {package}, or if it is a module of your own, put it beside the file that imports it."
    return install_hint(error.__cause__) if error.__cause__ else None


@contextmanager
def machine_errors() -> Iterator[None]:
    """Turns a refusal by the operating system, or a missing package, into a MachineError. Also a decorator."""
    try:
        yield
    except BuilderError:
        raise
    except OSError as cause:
        raise MachineError(str(cause), "Check that path's permissions and free space.") from cause
    except ImportError as cause:
        raise MachineError(" ".join(str(cause).split())[:300], install_hint(cause) or "") from cause


def suggest(wrong: str, available: Iterable[str], limit: int = 40) -> str:
    """Returns a "did you mean" hint for a wrong name, or else lists the names to choose from."""
    names = list(available)
    if close := difflib.get_close_matches(wrong, names, n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from: {abridge(names, limit)}" if names else "none is defined"


def abridge(names: Iterable[str], limit: int = 8) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
