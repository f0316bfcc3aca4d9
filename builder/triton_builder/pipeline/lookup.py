"""Finds what the caches hold, and has workers build the rest."""

import collections
import logging
from collections.abc import Callable, Collection, Mapping, Sequence

from triton_builder.core.errors import InputError, MachineError, abridge
from triton_builder.core.gpu import Gpu
from triton_builder.pipeline.executors.local import run_worker, search_path
from triton_builder.pipeline.keys import key_of
from triton_builder.spec.project import Project
from triton_builder.system.cache.facts import MachineState
from triton_builder.system.cache.shared import URL, SharedCache
from triton_builder.system.cache.store import Cache, Entry
from triton_builder.system.hardware import choose_gpu, find_gpu
from triton_builder.system.requirements import require_installed

log = logging.getLogger(__name__)


def state_of(project: Project, name: str, cache: Cache) -> MachineState:
    return MachineState(project.folder, search_path(project, project.sources(name)), cache.digests)


def find_cached(
    project: Project,
    names: Sequence[str],
    gpu: Gpu | None,
    cache: Cache,
    *,
    reuse: bool,
    shared: SharedCache | None = None,
) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries that hold, and the keys of the models that have none."""
    cached, missing = {}, {}
    states = {project.sources(name): state_of(project, name, cache) for name in names}
    for name in names:
        key, state = key_of(project, name, gpu, cache), states[project.sources(name)]
        label = f"{name} for {project.gpu_type.name}" if project.gpu_type else name
        found = cache.find(key, state) if reuse else "the cache is off"
        if shared and reuse and not isinstance(found, Entry):
            with shared.optional():
                if isinstance(found := shared.restore(key, state) or found, Entry):
                    log.info("%s: restored from the shared cache", label)
        if isinstance(found, Entry):
            cached[name] = found
        else:
            log.info("%s: %s", label, found)
            missing[name] = key
    return cached, missing


def obtain_entries(
    project: Project,
    names: Sequence[str],
    gpu: Gpu | None,
    cache: Cache,
    *,
    reuse: bool,
    shared: SharedCache | None = None,
    before_building: Callable[[Sequence[str]], Project] | None = None,
) -> tuple[dict[str, Entry], set[str]]:
    """An entry for each model, and the names of those that had to be built."""
    entries, missing = find_cached(project, names, gpu, cache, reuse=reuse, shared=shared)
    for model in dict.fromkeys(involved for name in missing for involved in project.involved(name)):
        require_installed(model, project.spec.models[model].requirements)
    if missing and gpu:
        _require_gpu(project.gpu_type, list(missing))
    if missing and before_building:
        project = before_building(list(missing))
    for group in worker_groups(project, missing):
        sources = project.sources(next(iter(group)))
        log.info("%s: importing torch", ", ".join(sources or group))
        entries |= run_worker(project, sources, group, gpu, cache)
    share_entries(project, entries, missing, cache, shared)
    return entries, set(missing)


def worker_groups(project: Project, keys: Mapping[str, str]) -> list[dict[str, str]]:
    """The models that one process builds, with their sources loaded once."""
    groups: dict[object, dict[str, str]] = collections.defaultdict(dict)
    for name, key in keys.items():
        # A `prepare` hook may patch a library for the whole process, so no other model shares that.
        has_hook = name in project.spec.models and project.spec.models[name].prepare
        groups[project.sources(name), name if has_hook else None][name] = key
    return list(groups.values())


def share_entries(
    project: Project, entries: Mapping[str, Entry], built: Collection[str], cache: Cache, shared: SharedCache | None
) -> None:
    """Old ones too: the shared cache may be newer than they are, or have let them expire."""
    if shared:
        with shared.optional(writing=True):
            for name, entry in entries.items():
                if shared.offer(entry, state_of(project, name, cache), is_new=name in built):
                    log.info("%s: put into the shared cache", name)


def require_variables_seen(name: str, entry: Entry, state: MachineState, place: str) -> None:
    """Code that has a default for a variable would otherwise build another model there than it does here."""
    if unset := state.unset_elsewhere(entry.facts()):
        raise InputError(
            f"{name} reads the variable {unset[0]}, which is set here and not {place}",
            "Pass its value through the source's args, or unset it.",
        )


def _require_gpu(wanted: Gpu | None, missing: Sequence[str]) -> None:
    if wanted is None:
        choose_gpu("gpu")  # a container may not see its host's
    elif not wanted.is_like(own := find_gpu()):
        raise MachineError(
            f"no cache has {abridge(missing)} for {wanted}, and this machine has {own or 'no GPU'}",
            f"Run build --gpu {wanted.name} on such a machine, with the same packages and the same {URL}. "
            "Or build with --ray.",
        )
