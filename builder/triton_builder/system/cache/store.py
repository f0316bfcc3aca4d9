"""Stores cache entries on disk: `PART/KEY/ID/` holds a step's files, its record and its facts."""

import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import platformdirs

from triton_builder.core.evidence import Artifact, Evidence
from triton_builder.system.cache.facts import Facts, MachineState
from triton_builder.system.digests import Digests, digest_file, digest_of
from triton_builder.system.files import PACKAGE, files_under

ARTIFACT = "artifact"
CASES = "cases.safetensors"
WARMUP = "warmup.safetensors"
LABELS = "labels."  # starts the name of a file of labels, and the output's name follows
INITIAL_STATE = "initial_state"  # a folder, which Triton knows by this name

Record = TypeVar("Record", Artifact, Evidence)


def cache_folder() -> Path:
    folder = os.environ.get("TRITON_BUILDER_CACHE") or platformdirs.user_cache_dir("triton-builder")
    return Path(folder).expanduser().resolve()


def package_files() -> dict[str, Path]:
    """Returns this package's files that are the same in a checkout, a wheel and an image: all but the Dockerfiles."""
    files = files_under(PACKAGE, without="__pycache__")
    return {name: file for name, file in files.items() if not name.startswith("system/containers/dockerfiles/")}


@dataclass(frozen=True)
class Entry(Generic[Record]):
    folder: Path
    record: Record
    elsewhere: Mapping[str, Path] = field(default_factory=dict)  # other GPU types' plans, in entries of their own

    def path(self, file: str) -> Path:
        return self.elsewhere.get(file, self.folder / file)

    def facts(self) -> Facts:
        return dict(json.loads((self.folder / "facts.json").read_bytes()))

    def is_intact(self, digests: Digests) -> bool:
        return all(digests.file(self.path(file)) == digest for file, digest in self.record.files.items())


class EntryStore(Generic[Record]):
    """The entries of one kind. A key may have several, for different facts."""

    def __init__(self, folder: Path, kind: type[Record], digests: Digests) -> None:
        self.folder, self._digests = folder, digests
        self._kind: type[Record] = kind

    def read(self, folder: Path) -> Entry[Record]:
        return Entry(folder, self._kind.model_validate_json((folder / "record.json").read_bytes()))

    def find(
        self, key: str, state: MachineState, fits: Callable[[Record], bool] = lambda _: True
    ) -> Entry[Record] | str | None:
        """Returns the newest entry that fits and is still valid, or else why the nearest is not, or else None."""
        reasons = []
        for folder in sorted((self.folder / key).glob("*"), key=os.path.getmtime, reverse=True):
            try:
                facts = (entry := self.read(folder)).facts()
                if entry_id(entry.record, facts) != folder.name:
                    raise ValueError("the record or the facts were altered")
                if not fits(entry.record):
                    continue
                if changed := state.first_change(facts):
                    reasons.append(f"{changed} changed")
                    continue
                if not entry.is_intact(self._digests):
                    raise ValueError("a file was altered")
            except (OSError, ValueError, TypeError):
                shutil.rmtree(folder, ignore_errors=True)
                reasons.append("its cache entry was damaged")
            else:
                with suppress(OSError):
                    os.utime(folder)  # for `cache prune`
                return entry
        return reasons[0] if reasons else None

    def store(self, key: str, built: Path, record: Record, facts: Facts) -> Entry[Record]:
        """Moves a finished folder into the cache, in one step. Digests that the record has already are kept."""
        digests = {name: record.files.get(name) or digest_file(path) for name, path in files_under(built).items()}
        record = record.model_copy(update={"files": digests})
        (built / "record.json").write_text(record.model_dump_json(), encoding="utf-8")
        (built / "facts.json").write_text(json.dumps(facts))
        folder = self.folder / key / entry_id(record, facts)
        folder.parent.mkdir(parents=True, exist_ok=True)
        for name, digest in digests.items():
            self._digests.expect(folder / name, built / name, digest)
        try:
            built.rename(folder)
        except OSError:
            if not folder.exists():
                raise
            # The same entry is there, perhaps damaged and perhaps being read: renew it file by file.
            for name, path in files_under(built).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(folder / name)
        return Entry(folder, record)


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digests = Digests(folder / "digests.json")
        self.models = EntryStore(folder / "models", Evidence, self.digests)  # checked, and ready to be laid out
        self.artifacts = EntryStore(folder / "artifacts", Artifact, self.digests)  # exported or compiled
        self.downloads = folder / "downloads"

    def code_digest(self, *parts: str) -> str:
        """Digests this package's files under these paths. A version number would miss an install from a branch."""
        return digest_of({name: digest for name, digest in self._code.items() if name.startswith(parts)})

    @functools.cached_property
    def _code(self) -> dict[str, str | None]:
        return {name: self.digests.file(file) for name, file in package_files().items()}

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a temporary folder from which `EntryStore.store` can move a result."""
        (self.folder / "scratch").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder / "scratch", ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def entry_id(record: Artifact | Evidence, facts: Facts) -> str:
    return digest_of([record.model_dump_json(), sorted(facts.items())])[:32]
