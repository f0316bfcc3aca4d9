"""The worker's entry point: `python -m triton_builder.worker.main ORDER EVENTS_FD`."""

import json
import logging
import os
import pickle
import sys
import traceback
from pathlib import Path
from typing import TextIO

from triton_builder.cache.watcher import Watcher
from triton_builder.errors import BuilderError, MachineError
from triton_builder.worker.launch import Order


class Events(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def send(self, **event: str) -> None:
        print(json.dumps(event), file=self._stream, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO:
            self.send(step=record.getMessage())
        else:
            print(record.getMessage())


def work(order: Order, events: Events) -> None:
    watcher = Watcher(order.cache, order.project.code_folders(order.sources))
    watcher.start()
    # Imported once the watcher runs, and before the user's folders can hide a library.
    from triton_builder.eager.user_code import ignore_users_bytecode
    from triton_builder.worker.steps import Workshop

    ignore_users_bytecode()
    sys.path[:] = order.import_path
    workshop = Workshop(order, watcher)
    for name in order.keys:
        events.send(built=name, folder=str(workshop.build(name)))


def main() -> None:
    order = pickle.loads(Path(sys.argv[1]).read_bytes())
    os.set_inheritable(descriptor := int(sys.argv[2]), False)
    del sys.argv[1:]  # the user's code may parse it
    with open(descriptor, "w") as stream:
        events = Events(stream)
        logger = logging.getLogger("triton_builder")
        logger.addHandler(events)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        try:
            work(order, events)
        except (BuilderError, OSError, MemoryError, ImportError) as cause:
            error = cause if isinstance(cause, BuilderError) else MachineError(f"{type(cause).__name__}: {cause}")
            events.send(
                error=type(error).__name__, message=error.message, fix=error.fix, traceback=traceback.format_exc()
            )


if __name__ == "__main__":
    main()
