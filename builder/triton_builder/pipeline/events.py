"""How a process that builds models reports to its parent: one marked line of JSON for each event."""

import collections
import json
import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from triton_builder.core import errors
from triton_builder.core.errors import BuilderError
from triton_builder.pipeline.tasks import Outcome
from triton_builder.system.cache.store import Cache

log = logging.getLogger(__name__)

MARK = "triton-builder-event "


class Sender(logging.Handler):
    """Sends outcomes to the parent process, and the package's log records as progress."""

    def __init__(self, stream: TextIO, names: Sequence[str]) -> None:
        super().__init__()
        self._stream, self.unreported = stream, list(names)

    def report(self, outcome: Outcome) -> None:
        self.unreported.remove(outcome.name)
        if isinstance(outcome.result, BuilderError):
            error = outcome.result
            details = {"message": error.message, "fix": error.fix, "code": error.code}
            trace = "".join(traceback.format_exception(error))
            self._send(model=outcome.name, status=error.exit_status, trace=trace, **details)
        else:
            self._send(model=outcome.name, folder=str(outcome.result.folder), steps=outcome.steps)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO:
            self._send(progress=record.getMessage())
        else:
            print(record.getMessage(), flush=True)

    def _send(self, **event: object) -> None:
        print(MARK + json.dumps(event), file=self._stream, flush=True)


@contextmanager
def reporting_to(stream: TextIO, names: Sequence[str]) -> Iterator[Sender]:
    """A failure that ends the block becomes the outcome of every model that has none yet."""
    sender, logger = Sender(stream, names), logging.getLogger("triton_builder")
    logger.addHandler(sender)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        with as_builder_errors():
            yield sender
    except BuilderError as error:
        for name in list(sender.unreported):
            sender.report(Outcome(name, error))


@contextmanager
def as_builder_errors() -> Iterator[None]:
    try:
        with errors.machine_errors():
            yield
    except BuilderError:
        raise
    except MemoryError as cause:
        raise errors.MachineError(f"out of memory: {cause}", "Lower the dims' max.") from cause
    except Exception as cause:
        raise errors.unexpected(cause) from cause


class Receiver:
    """Turns a child's lines into outcomes, and logs its progress."""

    def __init__(self, names: Sequence[str], cache: Cache) -> None:
        self.unreported, self._cache = list(names), cache
        self._doing = "starting"
        self._last_lines: collections.deque[str] = collections.deque(maxlen=5)

    def read(self, line: str) -> Outcome | None:
        if not line.startswith(MARK):
            log.debug("%s", line)
            self._last_lines.append(line)
            return None
        event = json.loads(line.removeprefix(MARK))
        if "progress" in event:
            self._doing = event["progress"]
            log.info("%s", self._doing)
            return None
        self.unreported.remove(name := event["model"])
        if "status" in event:
            error = errors.BY_STATUS[event["status"]](event["message"], event["fix"], code=event["code"])
            error.add_note(event["trace"])
            return Outcome(name, error)
        return Outcome(name, self._cache.models.read(Path(event["folder"])), tuple(event["steps"]))

    def crash(self, ending: str, output: Sequence[str] = ()) -> Outcome:
        """Returns a failed outcome for the model that the child was building when it died."""
        lines = [f"the build process {ending} at this step: {self._doing}", *(output[-5:] or self._last_lines)]
        fix = "SIGKILL usually means that memory ran out: lower the dims' max. --verbose shows all its output."
        return Outcome(self.unreported.pop(0), errors.CheckError("\n".join(lines), fix))
