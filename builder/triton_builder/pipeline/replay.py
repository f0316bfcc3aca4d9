"""Reruns the input that failed a build against the current code."""

from pathlib import Path

from triton_builder.core.errors import BuilderError, machine_errors
from triton_builder.core.evidence import Evidence
from triton_builder.formats import load_project
from triton_builder.pipeline.executors.local import LocalExecutor
from triton_builder.pipeline.tasks import Policy, Task
from triton_builder.sources.fetching import with_files
from triton_builder.system.cache.locking import using_cache
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.hardware import choose_gpu
from triton_builder.verification.explanations.failures import read_failure


@machine_errors()
@using_cache()
def replay(folder: Path) -> tuple[str, Evidence]:
    """Exports and checks the model with that input first, and publishes nothing."""
    failure = read_failure(folder)
    project = load_project(Path(failure.spec), failure.overrides)
    (name,) = project.select([failure.model])
    gpu, cache = choose_gpu(failure.target), Cache(cache_folder())
    project = with_files(project, [name], cache)
    (outcome,) = LocalExecutor(cache, folder.resolve()).run(project, [Task((name,), gpu)], Policy())
    if isinstance(outcome.result, BuilderError):
        raise outcome.result
    return name, outcome.result.record
