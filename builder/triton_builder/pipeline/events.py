"""How a process that builds models reports back: one marked line of JSON per event."""

import json
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from triton_builder.core import errors
from triton_builder.system.cache.store import Entry

log = logging.getLogger(__name__)

MARK = "triton-builder-event "
ERRORS = {kind.exit_status: kind for kind in (errors.CheckError, errors.InputError, errors.MachineError)}


class Sender(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def send(self, **event: object) -> None:
        print(MARK + json.dumps(event), file=self._stream, flush=True)

    def finished(self, name: str, folder: Path, *, built: bool) -> None:
        self.send(model=name, folder=str(folder), built=built)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO:
            self.send(step=record.getMessage())
        else:
            print(record.getMessage(), flush=True)


@contextmanager
def reporting_to(stream: TextIO) -> Iterator[Sender]:
    sender, logger = Sender(stream), logging.getLogger("triton_builder")
    logger.addHandler(sender)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        with errors.machine_errors():
            yield sender
    except (errors.BuilderError, MemoryError) as cause:
        error = (
            cause if isinstance(cause, errors.BuilderError) else errors.MachineError(f"{type(cause).__name__}: {cause}")
        )
        sender.send(status=error.exit_status, message=error.message, fix=error.fix, traceback=traceback.format_exc())


def receive(
    lines: Iterable[str], count: int, post_mortem: Callable[[], tuple[str, list[str]]]
) -> tuple[dict[str, Entry], set[str]]:
    """Wait for `count` models. Returns their entries, and the names of those that the cache did not have."""
    entries, built, doing = {}, set(), "starting"
    chatter: list[str] = []
    for line in lines:
        if not line.startswith(MARK):
            log.debug("%s", line)
            chatter = [*chatter[-4:], line]
            continue
        event = json.loads(line.removeprefix(MARK))
        if "step" in event:
            log.info("%s", doing := event["step"])
        elif "status" in event:
            error = ERRORS[event["status"]](event["message"], event["fix"])
            error.add_note(event["traceback"])
            raise error
        else:
            entries[event["model"]] = Entry.read(Path(event["folder"]))
            if event["built"]:
                built.add(event["model"])
            if len(entries) == count:
                return entries, built
    ending, output = post_mortem()
    raise errors.CheckError(
        "\n".join([f"the build process {ending} at this step: {doing}", *(output[-5:] or chatter)]),
        "SIGKILL usually means that memory ran out: lower the dims' max. --verbose shows all its output.",
    )
