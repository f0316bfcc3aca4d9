"""The worker's entry point: `python -m triton_builder.pipeline.worker.main ORDER EVENTS_FD`."""

import os
import pickle
import sys
from pathlib import Path

from triton_builder.pipeline.events import Sender, reporting_to
from triton_builder.pipeline.executors.local import Order
from triton_builder.system.cache.watcher import Watcher
from triton_builder.system.processes import collect_garbage_rarely, importing


def work(order: Order, sender: Sender) -> None:
    project = order.project
    downloads = [file for located in project.located.values() for file in located.downloads]
    watcher = Watcher(order.cache, project.code_folders(order.sources), downloads, project.factory_packages())
    with importing():
        watcher.start()
        # Imported once the watcher runs, and before the user's folders can hide a library.
        from triton_builder.pipeline.worker.steps import Workshop
        from triton_builder.sources.eager.user_code import ignore_users_bytecode

    ignore_users_bytecode()
    sys.path[:] = order.import_path
    workshop = Workshop(order, watcher)
    for name in order.keys:
        sender.finished(name, workshop.build(name), built=True)


def main() -> None:
    collect_garbage_rarely()
    order = pickle.loads(Path(sys.argv[1]).read_bytes())
    os.set_inheritable(descriptor := int(sys.argv[2]), False)
    del sys.argv[1:]  # the user's code may parse it
    with open(descriptor, "w") as stream, reporting_to(stream) as sender:
        work(order, sender)


if __name__ == "__main__":
    main()
