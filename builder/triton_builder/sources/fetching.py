"""Fetches the files that a project's sources and models name."""

import dataclasses
from collections.abc import Sequence

from triton_builder.core.errors import at
from triton_builder.core.s3_settings import S3
from triton_builder.sources.base import Source
from triton_builder.sources.checkpoints.layouts import locate
from triton_builder.sources.fetcher import Fetcher
from triton_builder.sources.huggingface.files import fetch_adapter, small_files
from triton_builder.sources.kinds import SOURCES
from triton_builder.spec.project import Project
from triton_builder.system.cache.store import Cache
from triton_builder.system.storage.store import Freshness, Store


class SourceFiles:
    """Fetches the files that a project's sources name, asking the Hub or S3 about each only once."""

    def __init__(self, project: Project, cache: Cache, freshness: Freshness = "check") -> None:
        self.project, self._cache, self._freshness = project, cache, freshness
        self._opened: dict[tuple[str, str], tuple[Store, str]] = {}
        self._located, self._pinned = dict(project.located), dict(project.pinned)

    def identify(self, names: Sequence[str]) -> Project:
        """Fetches only what these models' cache keys need.

        A Hub commit never changes, so its files wait for `fetch`.
        """
        return self._gather(names, from_hub=self._freshness == "refresh")

    def fetch(self, names: Sequence[str]) -> Project:
        return self._gather(names, from_hub=True)

    def _gather(self, names: Sequence[str], *, from_hub: bool) -> Project:
        project = self.project
        for name in sorted({source for model in names for source in project.sources(model)}):
            settings = project.spec.sources[name]
            for key in dict.fromkeys([settings.kind, "checkpoint"]):
                written = getattr(settings, key)
                if written and (name, key) not in self._located:
                    with at(f"sources.{name}.{key}"):
                        self._locate(name, SOURCES[key], written, from_hub=from_hub)
            if settings.adapter and (name, "adapter") not in self._located:
                with at(f"sources.{name}.adapter"):
                    self._located[name, "adapter"] = fetch_adapter(self._fetcher(name), settings.adapter)
        tasks = {*names, *map(project.task_read_by, names)}
        for name, task in project.spec.tasks.items():
            if name in tasks and task.processor and (name, "processor") not in self._located:
                with at(f"tasks.{name}.processor"):
                    fetcher = self._fetcher(project.spec.models[task.model].source)
                    self._located[name, "processor"] = fetcher.some_of(task.processor, small_files, "a processor")
        for name in sorted({model for chosen in names for model in project.involved(chosen)}):
            model = project.spec.models[name]
            if model.files and (name, "files") not in self._located:
                with at(f"models.{name}.files"):
                    self._located[name, "files"] = self._fetcher(model.source).collect(model.files)
        return dataclasses.replace(project, located=dict(self._located), pinned=dict(self._pinned))

    def _locate(self, name: str, source: Source, written: str, *, from_hub: bool) -> None:
        key, fetcher = source.key, self._fetcher(name)
        if (place := source.place(written, fetcher)) is None:
            return
        if (name, key) not in self._opened:
            self._opened[name, key] = fetcher.open(place)
        store, path = self._opened[name, key]
        if store.commits():
            self._pinned[name, key] = store.origin(path)
        if from_hub or not store.commits():
            self._located[name, key] = locate(store, path, self._cache.digests, beside=source.beside)

    def _fetcher(self, source: str | None) -> Fetcher:
        settings = self.project.spec.sources[source].s3 if source else S3()
        return Fetcher(self.project.folder, settings, self._cache, self._freshness)


def with_files(project: Project, names: Sequence[str], cache: Cache, freshness: Freshness = "check") -> Project:
    """Returns the project with the files of these models' sources fetched."""
    return SourceFiles(project, cache, freshness).fetch(names)
