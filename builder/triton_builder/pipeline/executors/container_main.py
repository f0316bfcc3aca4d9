"""The builder container's entry point: `python -m triton_builder.pipeline.executors.container_main ORDER`.

It fills the mounted cache as a local build would. Laying out, validating and publishing stay with the host.
"""

import pickle
import sys
from pathlib import Path

from triton_builder.core.errors import MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.pipeline.events import reporting_to
from triton_builder.pipeline.lookup import obtain_entries
from triton_builder.spec.project import Project
from triton_builder.system.cache.store import Cache

NOT_SHARED = "the container engine does not see this machine's files, so they cannot be mounted"
NOT_SHARED_FIX = (
    "Run the job itself in the builder image, or leave out --in-container. --server docker works either way."
)


def main() -> None:
    with reporting_to(sys.stdout) as sender:
        if not (path := Path(sys.argv[1])).exists():
            raise MachineError(NOT_SHARED, NOT_SHARED_FIX)
        order = pickle.loads(path.read_bytes())
        project, cache = Project.from_plain(order["project"]), Cache(Path(order["cache"]))
        gpu = order["gpu"] and Gpu.model_validate(order["gpu"])
        entries, built = obtain_entries(project, order["names"], gpu, cache, reuse=order["reuse"])
        cache.digests.save()
        for name, entry in entries.items():
            sender.finished(name, entry.folder, built=name in built)


if __name__ == "__main__":
    main()
