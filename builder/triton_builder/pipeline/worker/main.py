"""The worker's entry point: `python -m triton_builder.pipeline.worker.main JOB EVENTS_FD`."""

import gc
import os
import pickle
import sys
from pathlib import Path

from triton_builder.core.errors import BuilderError
from triton_builder.pipeline.events import Sender, as_builder_errors, reporting_to
from triton_builder.pipeline.tasks import Outcome
from triton_builder.pipeline.worker.job import WorkerJob
from triton_builder.sources.kinds import SOURCES
from triton_builder.system.cache.watcher import Watcher


def work(job: WorkerJob, sender: Sender) -> None:
    watcher = _watcher_for(job)
    watcher.start()
    gc.disable()  # imports make a million objects that all stay, and collecting among them takes a sixth of their time
    # Imported after the watcher starts, and before the user's folders can shadow a library.
    from triton_builder.pipeline.worker.builder import ModelBuilder
    from triton_builder.sources.eager.device import DeviceLost
    from triton_builder.sources.eager.user_code import ignore_users_bytecode

    ignore_users_bytecode()
    sys.path[:] = [*job.libraries, *job.import_path]
    gc.freeze()
    gc.enable()
    builder = ModelBuilder(job, watcher)
    for name in job.keys:
        try:
            with as_builder_errors():
                sender.report(builder.build(name))
        except BuilderError as error:
            sender.report(Outcome(name, error))
            if isinstance(error, DeviceLost) or not job.policy.keep_going:
                return  # if the rest is wanted, the parent starts another worker for it


def _watcher_for(job: WorkerJob) -> Watcher:
    project = job.project
    models = [project.spec.models[involved] for name in job.keys for involved in project.involved(name)]
    runs_user_code = any(SOURCES[project.spec.sources[name].kind].runs_user_code for name in job.sources)
    runs_user_code |= any(model.functions for model in models)
    downloads = [file for located in project.located.values() for file in located.downloads]
    folders = project.code_folders(job.sources)
    return Watcher(job.cache, folders, downloads, project.factory_packages(), native_reads=runs_user_code)


def main() -> None:
    job = pickle.loads(Path(sys.argv[1]).read_bytes())
    os.set_inheritable(descriptor := int(sys.argv[2]), False)
    del sys.argv[1:]  # the user's code may parse it
    with open(descriptor, "w") as stream, reporting_to(stream, list(job.keys)) as sender:
        work(job, sender)


if __name__ == "__main__":
    main()
