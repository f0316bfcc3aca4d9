"""Finds the results of steps in the caches."""

import logging
import os
from dataclasses import dataclass

from triton_builder.core.errors import InputError
from triton_builder.core.evidence import Evidence
from triton_builder.pipeline.keys import Keys
from triton_builder.pipeline.tasks import StepName
from triton_builder.spec.project import Project
from triton_builder.system.cache.facts import HostState, MachineState
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache, Entry
from triton_builder.system.processes import import_path

log = logging.getLogger(__name__)


def search_path(project: Project, sources: tuple[str, ...]) -> list[str]:
    """Returns the import path of a worker for these sources."""
    return list(dict.fromkeys([*map(os.fspath, project.code_folders(sources)), *import_path()]))


def state_of(project: Project, name: str, cache: Cache, *, for_container: bool = False) -> MachineState:
    kind = HostState if for_container else MachineState
    return kind(project.folder, search_path(project, project.sources(name)), cache.digests)


@dataclass(frozen=True)
class Caches:
    local: Cache
    shared: SharedCache | None = None

    def find(
        self, name: str, keys: Keys, state: MachineState, *, download: bool = True
    ) -> Entry[Evidence] | str | None:
        """Returns a valid cache entry, else why the closest entry with this key is stale, else None."""
        found = self.local.models.find(keys.check, state)
        if self.shared and not isinstance(found, Entry):
            with self.shared.optional():
                found = self.shared.restore(keys.check, state, download=download) or found
                if download and isinstance(found, Entry):
                    log.info("%s: restored from the shared cache", name)
        return found

    def steps_to_run(self, keys: Keys, state: MachineState | None) -> list[StepName]:
        """Returns the steps to run for a model whose check is not cached. With no `state`, nothing is reused."""
        before: dict[StepName, str | None] = {"export": keys.export, "compile": keys.compile}
        steps: list[StepName] = []
        for step, key in before.items():
            found = state and key and not steps and self.local.artifacts.find(key, state, lambda one: not one.failure)
            if key and not isinstance(found, Entry):
                steps.append(step)
        return [*steps, "check"]

    def share(self, name: str, entry: Entry[Evidence], state: MachineState, *, is_new: bool) -> None:
        """Uploads an entry to the shared cache, even an old one: that cache may be newer, or have expired it."""
        if self.shared:
            with self.shared.optional(writing=True):
                if self.shared.offer(entry, state, is_new=is_new):
                    log.info("%s: put into the shared cache", name)


def require_variables_seen(name: str, entry: Entry[Evidence], state: MachineState, place: str) -> None:
    """Raises if the model reads a variable that is set here but not in `place`, where a default would change it."""
    if unset := state.unset_elsewhere(entry.facts()):
        raise InputError(
            f"{name} reads the variable {unset[0]}, which is set here and not {place}",
            "Pass its value through the source's args, or unset it.",
        )
