"""Cache entries on disk: `models/KEY/ID/` holds an artifact, its examples, its record and its facts."""

import functools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import platformdirs

from triton_builder.core.evidence import Evidence
from triton_builder.system.cache.facts import Facts, MachineState
from triton_builder.system.digests import Digests, digest_file, digest_of
from triton_builder.system.files import PACKAGE, files_under

ARTIFACT = "artifact"
CASES = "cases.safetensors"
WARMUP = "warmup.safetensors"


def cache_folder() -> Path:
    folder = os.environ.get("TRITON_BUILDER_CACHE") or platformdirs.user_cache_dir("triton-builder")
    return Path(folder).expanduser().resolve()


def package_files() -> dict[str, Path]:
    """Those that are the same in a checkout, a wheel and an image."""
    files = files_under(PACKAGE, without="__pycache__")
    return {name: file for name, file in files.items() if not name.startswith("system/containers/dockerfiles/")}


@dataclass(frozen=True)
class Entry:
    folder: Path
    record: Evidence
    elsewhere: Mapping[str, Path] = field(default_factory=dict)  # other GPU types' plans, in entries of their own

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(folder, Evidence.model_validate_json((folder / "record.json").read_bytes()))

    def path(self, file: str) -> Path:
        return self.elsewhere.get(file, self.folder / file)

    def facts(self) -> Facts:
        return dict(json.loads((self.folder / "facts.json").read_bytes()))

    def is_intact(self, digests: Digests) -> bool:
        return all(digests.file(self.path(file)) == digest for file, digest in self.record.files.items())


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digests = Digests(folder / "digests.json")

    @functools.cached_property
    def tool_digest(self) -> str:
        """Of this package's own files: a version number would miss an install from a branch."""
        return digest_of({name: self.digests.file(file) for name, file in package_files().items()})

    def find(self, key: str, state: MachineState) -> Entry | str:
        """The entry that holds today, or else the reason why none does."""
        reasons = []
        for folder in sorted((self.folder / "models" / key).glob("*"), key=os.path.getmtime, reverse=True):
            try:
                facts = (entry := Entry.read(folder)).facts()
                if entry_id(entry.record, facts) != folder.name:
                    raise ValueError("the record or the facts were altered")
                if changed := state.first_change(facts):
                    reasons.append(f"{changed} changed")
                    continue
                if not entry.is_intact(self.digests):
                    raise ValueError("a file was altered")
            except (OSError, ValueError, TypeError):
                shutil.rmtree(folder, ignore_errors=True)
                reasons.append("its cache entry was damaged")
            else:
                with suppress(OSError):
                    os.utime(folder)  # for `cache prune`
                return entry
        return reasons[0] if reasons else "the cache has no build with these settings and this checkpoint"

    def store(self, key: str, built: Path, record: Evidence, facts: Facts) -> Path:
        """Move a finished folder into the cache, in one step."""
        digests = {name: digest_file(path) for name, path in files_under(built).items()}
        return self.adopt(key, built, record.model_copy(update={"files": digests}), facts)

    def adopt(self, key: str, built: Path, record: Evidence, facts: Facts) -> Path:
        """The same, of a folder whose files are known to have the record's digests."""
        (built / "record.json").write_text(record.model_dump_json(), encoding="utf-8")
        (built / "facts.json").write_text(json.dumps(facts))
        folder = self.folder / "models" / key / entry_id(record, facts)
        folder.parent.mkdir(parents=True, exist_ok=True)
        for name, digest in record.files.items():
            self.digests.expect(folder / name, built / name, digest)
        try:
            built.rename(folder)
        except OSError:
            if not folder.exists():
                raise
            # The same entry is there, perhaps damaged and perhaps being read: renew it file by file.
            for name, path in files_under(built).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(folder / name)
        return folder

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder from which `store` can move a result."""
        (self.folder / "scratch").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder / "scratch", ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def entry_id(record: Evidence, facts: Facts) -> str:
    return digest_of([record.model_dump(), sorted(facts.items())])[:32]
