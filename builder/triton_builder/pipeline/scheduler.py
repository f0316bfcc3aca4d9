"""Gets each part of a build from a cache, or from whoever can build it: this machine, a container, or Ray."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from triton_builder.pipeline.assembly import assemble
from triton_builder.pipeline.lookup import find_cached, obtain_entries, share_entries, worker_groups
from triton_builder.pipeline.targets import Fleet, Part
from triton_builder.sources.fetching import SourceFiles
from triton_builder.spec.project import Project
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache, Entry

if TYPE_CHECKING:
    from triton_builder.pipeline.executors.ray.cluster import Cluster

Obtained = tuple[dict[str, Entry], set[str]]  # and the names of those that had to be built


@dataclass(frozen=True)
class Supply:
    files: SourceFiles
    cache: Cache
    shared: SharedCache | None
    reuse: bool
    before_building: Callable[[], None]

    def here(self, parts: Sequence[Part], fleet: Fleet) -> Obtained:
        def obtain(part: Part) -> Obtained:
            def prepare(missing: Sequence[str]) -> Project:
                project = _for(part, self.files.fetch(missing))
                self.before_building()
                return project

            project = _for(part, self.files.identify(part.names))
            return obtain_entries(
                project, part.names, part.gpu, self.cache, reuse=self.reuse, shared=self.shared, before_building=prepare
            )

        return _one_by_one(parts, fleet, obtain)

    def in_container(self, parts: Sequence[Part], fleet: Fleet, base: str | None) -> Obtained:
        from triton_builder.pipeline.executors.container import obtain_entries_in_container

        def obtain(part: Part) -> Obtained:
            project, gpus = _for(part, self.files.fetch(part.names)), fleet.here is not None
            return obtain_entries_in_container(
                project, part.names, part.gpu, self.cache, reuse=self.reuse, shared=self.shared, base=base, gpus=gpus
            )

        return _one_by_one(parts, fleet, obtain)

    def on_ray(self, parts: Sequence[Part], cluster: "Cluster") -> Obtained:
        entries, steps = {}, dict[Part, dict[str, str]]()
        for part in parts:
            project = _for(part, self.files.identify(part.names))
            entries[part.gpu_type], missing = find_cached(
                project, part.names, part.gpu, self.cache, reuse=self.reuse, shared=self.shared
            )
            share_entries(project, entries[part.gpu_type], (), self.cache, self.shared)
            steps |= {dataclasses.replace(part, names=tuple(keys)): keys for keys in worker_groups(project, missing)}
        built = set()
        if steps:
            cluster.require_nodes_for(list(steps))
            project = self.files.fetch([name for step in steps for name in step.names])
            self.before_building()
            for step, finished, new in cluster.run(project, steps, reuse=self.reuse):
                entries[step.gpu_type] |= finished
                built |= new
        return _joined(list(entries.values())), built


def _for(part: Part, project: Project) -> Project:
    return dataclasses.replace(project, gpu_type=part.gpu_type)


def _one_by_one(parts: Sequence[Part], fleet: Fleet, obtain: Callable[[Part], Obtained]) -> Obtained:
    """This machine's own part first, so that it is shared even if another type's is still missing."""
    in_turn = sorted(parts, key=lambda part: not (part.gpu and part.gpu.is_like(fleet.here)))
    obtained = {part: obtain(part) for part in in_turn}
    return _joined([obtained[part][0] for part in parts]), {name for _, built in obtained.values() for name in built}


def _joined(each: Sequence[dict[str, Entry]]) -> dict[str, Entry]:
    return {name: assemble(name, [entries[name] for entries in each if name in entries]) for name in each[0]}
