"""Opens one side of a comparison: a repository, a place that `deploy` writes, or a running server."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format

from triton_builder.core.errors import InputError
from triton_builder.core.manifest import HISTORY, Manifest
from triton_builder.core.s3_settings import S3
from triton_builder.release.deployment.destination import Destination
from triton_builder.release.deployment.versions import CONFIG
from triton_builder.serving.catalog import Catalog, catalog_of_folder, open_catalog
from triton_builder.serving.client import Client
from triton_builder.serving.hand_written.folder import read_folder
from triton_builder.serving.launchers.choice import ServerChoice
from triton_builder.serving.remote import connected, launched
from triton_builder.system.cache.store import CASES, Cache, cache_folder
from triton_builder.system.storage.urls import open_remote

SERVER = re.compile(r"(grpc://|http://)?([\w.\-]+|\[[\da-fA-F:]+\]):\d{1,5}/?")


@dataclass(frozen=True)
class Launching:
    server: ServerChoice
    image: str | None
    timeout: float


@dataclass(frozen=True)
class Side:
    place: str
    catalog: Catalog
    launching: Launching

    def has_cases(self, manifest: Manifest) -> bool:
        return bool(self.catalog.root and (self.catalog.root / manifest.name / CASES).is_file())

    def labels(self, name: str) -> dict[str, list[str]] | None:
        """By output. A server does not tell them."""
        return read_folder(self.catalog.root / name).labels if self.catalog.root else None

    def reach(self, models: Sequence[Manifest]) -> AbstractContextManager[Client]:
        how = self.launching
        if self.catalog.root is None:
            return connected(self.place, None, how.timeout)
        return launched(self.catalog.root, self.catalog.with_needs(models), how.server, how.image, how.timeout)


@contextmanager
def opened(place: str, launching: Launching, s3: S3) -> Iterator[Side]:
    if SERVER.fullmatch(place) and not Path(place).exists():
        yield Side(place, open_catalog(None, lambda: connected(place, None, launching.timeout)), launching)
    elif "://" in place or Path(place, HISTORY).exists():
        with Cache(cache_folder()).scratch() as scratch:
            yield Side(place, _downloaded(Destination(open_remote(place, s3)), scratch), launching)
    elif Path(place).is_dir():
        catalog = open_catalog(place, None)
        built = {name: manifest for name, manifest in catalog.manifests.items() if not manifest.hand_written}
        yield Side(place, catalog_of_folder(Path(place).resolve(), built), launching)
    else:
        raise InputError(f"{place} is not a folder", "Name a repository, a place that deploy writes, or HOST:PORT.")


def _downloaded(destination: Destination, folder: Path) -> Catalog:
    """Copies the served versions into a folder, as a repository that Triton can load."""
    destination.require_deployed()
    built = {}
    for name, live in destination.survey(()).items():
        for number in live.config.version_policy.specific.versions:
            for path in destination.files_of(name, number):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                destination.remote.download(path, folder / path)
        (folder / name / CONFIG).write_text(
            text_format.MessageToString(live.config, use_short_repeated_primitives=True)
        )
        destination.download_cases(name, live.version, folder / name / CASES)
        if not live.manifest.hand_written:
            built[name] = live.manifest.model_copy(update={"version": live.version})
    return catalog_of_folder(folder, built)
