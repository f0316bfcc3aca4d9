"""What the command shows: progress and errors on stderr, results on stdout."""

import json
import logging
import shlex
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from rich import box, filesize
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from triton_builder.cache.upkeep import PARTS, Item
from triton_builder.errors import BuilderError, MachineError
from triton_builder.jobs.report import BuildReport, ImageReport, ModelReport, Report
from triton_builder.record import Record
from triton_builder.serving.server import Server

if TYPE_CHECKING:
    from triton_builder.jobs.doctor import Finding
    from triton_builder.jobs.export import ExportReport
    from triton_builder.jobs.init import InitReport
    from triton_builder.jobs.inspect import Inspection

INTERRUPTED = 130
SECONDS_BETWEEN_UPDATES = 10


def _console(*, stderr: bool = False) -> Console:
    # No markup: names and messages are the user's text, brackets and all.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    return console


class StepDisplay(logging.Handler):
    """On a terminal the running step has a spinner, and stays with its duration. Elsewhere each step is a line."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
        self._spinner = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._spinner.add_task("", total=None)
        self._step: tuple[str, float] | None = None
        self._printed = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            self._console.print(Text.assemble(("warning: ", "bold yellow"), message), soft_wrap=True)
        elif record.levelno < logging.INFO:
            self._console.print(message, style="dim", soft_wrap=True)
        elif getattr(record, "update", False):
            self._update(message)
        elif self._console.is_interactive:
            self._end_step()
            self._step = message, time.monotonic()
            self._spinner.reset(self._task, description=message)
            self._spinner.start()
        else:
            self._print_step(message)

    def _update(self, message: str) -> None:
        """News of the running step, which may come many times a second."""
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
    console = _console(stderr=True)
    display, logger = StepDisplay(console), logging.getLogger("triton_builder")
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(display)
    # Each of these unwinds like Ctrl-C, so that servers stop and staged files go. nohup keeps its say.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        try:
            yield display
        finally:
            display.finish()
            logger.removeHandler(display)
    except KeyboardInterrupt:
        if not until_stopped:
            _fail(console, BuilderError("interrupted"), INTERRUPTED, as_json=as_json)
    except Exception as cause:
        if verbose:
            console.print(traceback.format_exc(), soft_wrap=True)
        error = _as_builder_error(cause)
        _fail(console, error, error.exit_status, as_json=as_json)


def _as_builder_error(error: Exception) -> BuilderError:
    if isinstance(error, BuilderError):
        return error
    if isinstance(error, OSError):
        return MachineError(str(error), "Check that path's permissions and free space.")
    return BuilderError(f"unexpected {type(error).__name__}: {error}", "This is a bug; --verbose shows where.")


def _fail(console: Console, error: BuilderError, status: int, *, as_json: bool) -> NoReturn:
    console.print(Text.assemble(("error: ", "bold red"), error.message), soft_wrap=True)
    if error.fix:
        console.print(Text.assemble(("fix: ", "bold"), error.fix), soft_wrap=True)
    if as_json:
        _print_json({"error": {"message": error.message, "fix": error.fix, "exit_status": status}})
    raise SystemExit(status)


def _print_json(document: object) -> None:
    print(json.dumps(document), flush=True)


def _table(*headers: str) -> Table:
    return Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)


def show_report(report: Report, *, as_json: bool) -> None:
    if as_json:
        _print_json(report.model_dump(mode="json"))
        return
    console, table = _console(), _table("model", "format", "batch", "status", "level", "error / limit")
    for model in report.models:
        table.add_row(
            Text(model.name, "bold"),
            f"{model.format} {model.precision or ''}",
            str(model.max_batch_size or "off"),
            model.status,
            Text(model.level, "green" if model.served else "yellow"),
            "" if model.error is None else f"{model.error:.1e} / {model.tolerance:g}",
        )
    console.print(table)
    for line in (*_proofs(report.models), *report.notes):
        console.print(line, soft_wrap=True)
    target = f" (target {report.target})" if isinstance(report, BuildReport) else ""
    console.print(f"Repository: {report.repository}{target}", soft_wrap=True)
    if isinstance(report, ImageReport):
        outcome = f"pushed with digest {report.digest}" if report.digest else f"not pushed; its id is {report.image_id}"
        console.print(f"Image: {report.tag}, {outcome}", soft_wrap=True)


def _proofs(models: Sequence[ModelReport]) -> Iterator[str]:
    """Each statement once, after the names of the models that it is true of."""
    statements: dict[str, list[str]] = {}
    for model in models:
        said = list(model.notes)
        if served := model.served:
            merged = ", also in batches that it merged" if served.largest_merged_batch else ""
            triton = f"Triton {served.server_version} ({served.image or served.server})"
            said.insert(0, f"Validated on {triton} over {' and '.join(served.protocols)}{merged}.")
        for statement in said:
            statements.setdefault(statement, []).append(model.name)
    return (f"{', '.join(names)}: {statement}" for statement, names in statements.items())


def show_export(report: "ExportReport", *, as_json: bool) -> None:
    if as_json:
        _print_json(report.model_dump(mode="json"))
        return
    console, table = _console(), _table("model", "format", "error / limit", "files")
    for model in report.models:
        kind, error = f"{model.format} {model.precision}", f"{model.error:.1e} / {model.tolerance:g}"
        table.add_row(Text(model.name, "bold"), kind, error, "\n".join(map(str, model.files)))
    console.print(table)
    notes = [f"{model.name}: {note}" for model in report.models for note in model.notes]
    for line in (*notes, *report.notes, f"Checked against PyTorch (target {report.target}), and not run on Triton."):
        console.print(line, soft_wrap=True)


def show_draft(report: "InitReport", *, as_json: bool) -> None:
    if as_json:
        _print_json(report.model_dump(mode="json"))
        return
    command = shlex.join(["triton-builder", "build", *[str(report.spec)] * (report.spec != Path("builder.yaml"))])
    for line in (f"Wrote {report.spec}, with {', '.join(report.models)}.", *report.notes, f"Next: {command}"):
        _console().print(line, soft_wrap=True)


def show_inspection(found: "Inspection", *, every_key: bool, as_json: bool) -> None:
    if as_json:
        _print_json(found.model_dump(mode="json"))
        return
    console, files = _console(), f" in {found.files} files" * (found.files > 1)
    console.print(f"{found.checkpoint}: {found.layout}; {filesize.decimal(found.bytes)}{files}", soft_wrap=True)
    if every_key:
        table = _table("key", "shape", "dtype")
        for key in found.keys:
            table.add_row(key.name, str(key.shape), key.dtype)
    else:
        table = _table("prefix", "tensors", "elements", "dtypes", "")
        for group in found.groups:
            counts = f"{group.tensors:,}", f"{group.elements:,}"
            table.add_row(group.prefix or "(none)", *counts, ", ".join(group.dtypes), "EMA" * group.ema)
    console.print(table)
    where = ", ".join(repr(prefix) for prefix in found.ema)
    console.print(f"EMA: yes, under {where}" if found.ema else "EMA: no", soft_wrap=True)
    if found.not_run:
        console.print(f"Objects in it that were not loaded: {', '.join(found.not_run)}", soft_wrap=True)


def show_server(server: Server, *, as_json: bool) -> None:
    if as_json:
        _print_json({"server": server.kind, "http_url": server.http_url, "grpc_url": server.grpc_url})
    else:
        print(f"Triton is ready: HTTP on {server.http_url}, gRPC on {server.grpc_url}. Ctrl-C stops it.", flush=True)


def show_replay(name: str, record: Record, *, as_json: bool) -> None:
    error = max(record.checks[0].errors.values())
    if as_json:
        _print_json({"name": name, "route": record.route, "error": error, "tolerance": record.tolerance})
    else:
        print(f"{name} now passes every check, and that input with an error of {error:.1e}. Build it to publish it.")


def show_cache(folder: Path, items: Sequence[Item], fate: str, *, as_json: bool) -> None:
    groups = {part: [item.bytes for item in items if item.part == part] for part in PARTS}
    if as_json:
        parts = {part: {"items": len(sizes), "bytes": sum(sizes)} for part, sizes in groups.items()}
        _print_json({"folder": str(folder), fate: parts})
        return
    console, table = _console(), _table("", f"items {fate}", "size")
    for part, sizes in groups.items():
        table.add_row(part, str(len(sizes)), filesize.decimal(sum(sizes)))
    console.print(table)
    console.print(f"Cache: {folder}", soft_wrap=True)


def show_findings(findings: "Sequence[Finding]", *, as_json: bool) -> None:
    if as_json:
        _print_json({"findings": [finding.model_dump() for finding in findings]})
        return
    table = _table("", "", "found", "to get it")
    for finding in findings:
        table.add_row(
            finding.name, Text("yes", "green") if finding.ok else Text("no", "yellow"), finding.detail, finding.fix
        )
    _console().print(table)
