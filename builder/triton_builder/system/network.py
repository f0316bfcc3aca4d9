"""The switch behind --offline. All that downloads asks here first."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from triton_builder.core.errors import MachineError

FETCH_FIRST = "Run triton-builder fetch on a machine with a network, and copy what it names."
USE_LAST_DOWNLOAD = "Try again, or pass --offline to use what was last downloaded, which may be outdated."

_offline = ContextVar("offline", default=False)


@contextmanager
def offline_if(wanted: bool) -> Iterator[None]:
    token = _offline.set(wanted or _offline.get())
    try:
        yield
    finally:
        _offline.reset(token)


def is_offline() -> bool:
    return _offline.get()


def require_online(to: str) -> None:
    if is_offline():
        raise MachineError(f"the job is offline, and would have to {to}", FETCH_FIRST)


def offline_variables() -> dict[str, str]:
    """Returns the environment that keeps pip and the Hub's libraries offline in a child process, if this one is."""
    return {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"} if is_offline() else {}
