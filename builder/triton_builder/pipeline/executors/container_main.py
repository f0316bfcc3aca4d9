"""The builder container's entry point. Its arguments are a file of settings and the models' names."""

import pickle
import sys
from pathlib import Path

from triton_builder.core.errors import MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.pipeline.events import reporting_to
from triton_builder.pipeline.executors.local import LocalExecutor
from triton_builder.pipeline.lookup import Caches
from triton_builder.pipeline.scheduler import Scheduler
from triton_builder.pipeline.tasks import Policy, Task
from triton_builder.sources.fetching import SourceFiles
from triton_builder.spec.project import Project
from triton_builder.system.cache.store import Cache


def not_shared() -> MachineError:
    return MachineError(
        "the container engine does not see this machine's files, so they cannot be mounted",
        "Run the job itself in the builder image, or leave out --in-container. --server docker works either way.",
    )


def main() -> None:
    file, *names = sys.argv[1:]
    with reporting_to(sys.stdout, names) as sender:
        if not Path(file).exists():
            raise not_shared()
        arguments = pickle.loads(Path(file).read_bytes())
        project, cache = Project.from_plain(arguments["project"]), Cache(Path(arguments["cache"]))
        task = Task(tuple(names), arguments["gpu"] and Gpu.model_validate(arguments["gpu"]), project.gpu_type)
        policy = Policy(**arguments["policy"])
        results = Scheduler(SourceFiles(project, cache), Caches(cache), LocalExecutor(cache), policy).run([task])
        cache.digests.save()
        for name, result in results.items():
            sender.report(result.as_outcome(name))


if __name__ == "__main__":
    main()
