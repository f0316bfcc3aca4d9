"""Runs child processes that never outlive this one."""

import collections
import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)

PR_SET_CHILD_SUBREAPER = 36


class Output:
    """Keeps the last lines of a stream, which it reads in the background and logs as they come."""

    def __init__(self, stream: Iterable[str]) -> None:
        self._lines: collections.deque[str] = collections.deque(maxlen=2000)
        self.listeners: list[Callable[[str], None]] = []  # each gets the lines to come
        self._reader = threading.Thread(target=self._read, args=(stream,), daemon=True)
        self._reader.start()

    def _read(self, stream: Iterable[str]) -> None:
        for line in stream:
            self._lines.append(line.rstrip())
            log.debug("%s", line.rstrip())
            for listener in self.listeners:
                listener(line.rstrip())

    def lines(self) -> list[str]:
        """Returns the lines kept, after waiting up to a second for the last output of a writer that has ended."""
        self._reader.join(timeout=1)
        return list(self._lines.copy())


@contextmanager
def supervised(
    command: Sequence[str], *, cwd: Path, env: Mapping[str, str], grace: float = 0, pass_fds: Sequence[int] = ()
) -> Iterator[tuple[subprocess.Popen[str], Output]]:
    """Run a command. On leaving it gets SIGTERM and `grace` seconds, then it and all that it started are killed."""
    # The watchdog leads the process group, and kills it when its stdin closes. So that happens on kill -9 too.
    with subprocess.Popen(["sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0) as watchdog:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            pass_fds=pass_fds,
            process_group=watchdog.pid,
        )
        try:
            yield process, Output(process.stdout or ())
        finally:
            try:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(watchdog.pid, signal.SIGKILL)
                process.wait()
                with suppress(ChildProcessError):
                    while os.waitpid(-watchdog.pid, 0):
                        pass


@contextmanager
def removing(*prefixes: Path) -> Iterator[None]:
    """Removes the paths that begin with these, on leaving or else a moment after this process is killed."""
    script = 'read _ || sleep 1; for prefix; do rm -rf -- "$prefix"*; done'
    command = ["sh", "-c", script, "sh", *map(str, prefixes)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as remover:
        try:
            yield
        finally:
            remover.communicate(b"now\n")


def adopt_orphans() -> None:
    """Adopts the children of killed children, so that `supervised` can reap them. Many containers have no init."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def trim_heap() -> None:
    """Returns freed memory to the system. glibc would keep it, and the next step's large blocks would add to it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def ending_of(process: subprocess.Popen[str]) -> str | None:
    return None if process.poll() is None else describe_exit(process.returncode)


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def import_path() -> list[str]:
    """Returns sys.path as absolute paths, for a child that must find the same modules from another folder."""
    return [os.path.abspath(entry) for entry in sys.path]
