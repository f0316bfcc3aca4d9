"""Prints progress and errors on stderr."""

import functools
import logging
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from rich.console import Console
from rich.text import Text

from triton_builder.cli.output import make_console, print_json
from triton_builder.core.errors import BuilderError, machine_errors, unexpected

if TYPE_CHECKING:
    from rich.progress import Progress

INTERRUPTED = 130
SECONDS_BETWEEN_UPDATES = 10


class StepDisplay(logging.Handler):
    """Shows progress. A terminal gets a spinner, then the step's duration; elsewhere each step is one line."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._step: tuple[str, float] | None = None
        self._printed = 0.0
        self._count = ""  # such as "[2/7] "

    @functools.cached_property
    def _spinner(self) -> "Progress":
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn  # only a terminal needs them

        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
        spinner = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
        self._task = spinner.add_task("", total=None)
        return spinner

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            self._console.print(Text.assemble(("warning: ", "bold yellow"), message), soft_wrap=True)
        elif record.levelno < logging.INFO:
            self._console.print(message, style="dim", soft_wrap=True)
        elif count := getattr(record, "step", None):
            self._count = count
        elif getattr(record, "update", False):
            self._update(self._count + message)
        else:
            self._start(self._count + message)

    def _start(self, message: str) -> None:
        if self._console.is_interactive:
            self._end_step()
            self._step = message, time.monotonic()
            self._spinner.reset(self._task, description=message)
            self._spinner.start()
        else:
            self._print_step(message)

    def _update(self, message: str) -> None:
        """Updates the running step's text. This may be called many times a second."""
        self._spinner.update(self._task, description=message)
        if not self._console.is_interactive and time.monotonic() - self._printed > SECONDS_BETWEEN_UPDATES:
            self._print_step(message)

    def _print_step(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)
        self._printed = time.monotonic()

    def _end_step(self) -> None:
        if self._step:
            message, seconds = self._step[0], time.monotonic() - self._step[1]
            self._console.print(Text.assemble(f"  {message}", (f"  {seconds:.1f} s" if seconds >= 0.1 else "", "dim")))
            self._step = None

    def finish(self) -> None:
        if self._step:
            self._spinner.stop()
            self._end_step()


@contextmanager
def running(*, as_json: bool, verbose: bool, until_stopped: bool = False) -> Iterator[StepDisplay]:
    """Show a job's progress, and turn its failure into a message and an exit status."""
    console = make_console(stderr=True)
    display, logger = StepDisplay(console), logging.getLogger("triton_builder")
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(display)
    # Treat these like Ctrl-C, so that servers stop and staged files are removed. Under nohup, SIGHUP stays ignored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        try:
            with machine_errors():
                yield display
        finally:
            display.finish()
            logger.removeHandler(display)
    except KeyboardInterrupt:
        # If it passed through an exec, as in an import, CPython would die by SIGINT at exit. Another exec resets that.
        exec("")
        if not until_stopped:
            _fail(console, BuilderError("interrupted"), INTERRUPTED, as_json=as_json)
    except Exception as cause:
        if verbose:
            console.print(traceback.format_exc(), soft_wrap=True)
        error = cause if isinstance(cause, BuilderError) else unexpected(cause)
        _fail(console, error, error.exit_status, as_json=as_json)


def exit_on(failures: Sequence[str], status: int = BuilderError.exit_status) -> None:
    """Prints the failures and exits, if there are any. For jobs that show results even when they fail."""
    for failure in failures:
        make_console(stderr=True).print(Text.assemble(("error: ", "bold red"), failure), soft_wrap=True)
    if failures:
        raise SystemExit(status)


def _fail(console: Console, error: BuilderError, status: int, *, as_json: bool) -> NoReturn:
    console.print(Text.assemble(("error: ", "bold red"), error.message), soft_wrap=True)
    if error.fix:
        console.print(Text.assemble(("fix: ", "bold"), error.fix), soft_wrap=True)
    if as_json:
        failures = [{"model": name, **_as_json(failure)} for name, failure in error.failures.items()]
        details = {"failures": failures} if failures else {}
        print_json({"error": {**_as_json(error), "exit_status": status, **details}})
    raise SystemExit(status)


def _as_json(error: BuilderError) -> dict[str, str | None]:
    return {"message": error.message, "fix": error.fix, "code": error.code}
