"""Finds what the cache holds, and has workers build the rest."""

import collections
import logging
from collections.abc import Callable, Sequence

from triton_builder.cache.facts import World
from triton_builder.cache.keys import key_of
from triton_builder.cache.store import Cache, Entry
from triton_builder.hardware import Gpu
from triton_builder.spec.project import Project
from triton_builder.worker.launch import run_worker, search_path

log = logging.getLogger(__name__)


def find_cached(
    project: Project, names: Sequence[str], gpu: Gpu | None, cache: Cache, *, reuse: bool
) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries that hold, and the keys of the models that have none."""
    cached, missing = {}, {}
    worlds = {
        sources: World(project.folder, search_path(project, sources), cache.digests)
        for sources in map(project.sources, names)
    }
    for name in names:
        key = key_of(project, name, gpu, cache)
        found = cache.find(key, worlds[project.sources(name)]) if reuse else "the cache is off"
        if isinstance(found, Entry):
            cached[name] = found
        else:
            log.info("%s: %s", name, found)
            missing[name] = key
    return cached, missing


def obtain_entries(
    project: Project,
    names: Sequence[str],
    gpu: Gpu | None,
    cache: Cache,
    *,
    reuse: bool,
    before_building: Callable[[Sequence[str]], Project] | None = None,
) -> tuple[dict[str, Entry], set[str]]:
    """An entry for each model, and the names of those that had to be built."""
    entries, missing = find_cached(project, names, gpu, cache, reuse=reuse)
    if missing and before_building:
        project = before_building(list(missing))
    groups: dict[tuple[tuple[str, ...], str | None], dict[str, str]] = collections.defaultdict(dict)
    for name, key in missing.items():
        # A `prepare` hook may patch a library for the whole process, so no other model shares that.
        has_hook = name in project.spec.models and project.spec.models[name].prepare
        groups[project.sources(name), name if has_hook else None][name] = key
    for (sources, _), group in groups.items():
        log.info("%s: importing torch", ", ".join(sources or group))
        entries |= run_worker(project, sources, group, gpu, cache)
    return entries, set(missing)
