"""The parent's side: starts a worker and relays what it reports."""

import os
import pickle
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from triton_builder.core.errors import CheckError, MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.pipeline.events import receive
from triton_builder.spec.project import Project
from triton_builder.system.cache.facts import variable_digests
from triton_builder.system.cache.store import Cache, Entry
from triton_builder.system.processes import describe_exit, import_path, supervised

NEARLY_FULL = 2**20
# By default glibc hands each large tensor back to the kernel, and takes the next one a small page at a time.
FEWER_PAGE_FAULTS = ":".join(
    f"glibc.malloc.{setting}" for setting in ("hugetlb=1", f"mmap_threshold={2**25}", f"trim_threshold={2**28}")
)


@dataclass(frozen=True)
class Order:
    project: Project
    sources: tuple[str, ...]
    keys: dict[str, str]  # of the models to build
    gpu: Gpu | None
    cache: Path
    scratch: Path
    import_path: list[str]
    replay: Path | None = None  # a saved failure, whose input is checked first
    variables: dict[str, str] = field(default_factory=variable_digests)  # the parent's, which the next build has too


def search_path(project: Project, sources: tuple[str, ...]) -> list[str]:
    """Where a worker for these sources finds modules."""
    return list(dict.fromkeys([*map(str, project.code_folders(sources)), *import_path()]))


def run_worker(
    project: Project,
    sources: tuple[str, ...],
    keys: dict[str, str],
    gpu: Gpu | None,
    cache: Cache,
    replay: Path | None = None,
) -> dict[str, Entry]:
    """Build models into the cache. Those finished before a failure stay there."""
    with cache.scratch() as scratch:
        order = Order(project, sources, keys, gpu, cache.folder, scratch, search_path(project, sources), replay)
        (scratch / "order").write_bytes(pickle.dumps(order))
        read_end, write_end = os.pipe()
        command = [
            sys.executable,
            "-P",
            "-u",
            "-m",
            "triton_builder.pipeline.worker.main",
            str(scratch / "order"),
            str(write_end),
        ]
        env = {"GLIBC_TUNABLES": FEWER_PAGE_FAULTS, **os.environ, "PYTHONPATH": os.pathsep.join(import_path())}
        # NVIDIA's images set the first, which makes fp32 inexact. A plan loads only where the second is as it was here.
        for name in ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"):
            env.pop(name, None)
        with (
            open(read_end) as events,
            open(write_end) as workers_end,
            supervised(command, cwd=project.folder, env=env, pass_fds=[write_end]) as (process, output),
        ):
            workers_end.close()
            try:
                return receive(events, len(keys), lambda: (describe_exit(process.wait()), output.lines()))[0]
            except CheckError as error:
                # On a full disk torch's writers raise something obscure, or abort.
                if shutil.disk_usage(scratch).free < NEARLY_FULL:
                    fix = "Run triton-builder cache prune, or set TRITON_BUILDER_CACHE."
                    raise MachineError(f"no space is left for the cache, {cache.folder}", fix) from error
                raise
