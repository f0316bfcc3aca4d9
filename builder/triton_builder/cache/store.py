"""Cache entries on disk: `models/KEY/ID/` holds an artifact, its examples, its record and its facts."""

import functools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from triton_builder.cache.digests import Digests, digest_file, digest_of
from triton_builder.cache.facts import Facts, World
from triton_builder.files import files_under
from triton_builder.record import Record

ARTIFACT = "artifact"
CASES = "cases.safetensors"
WARMUP = "warmup.safetensors"


def cache_folder() -> Path:
    folder = os.environ.get("TRITON_BUILDER_CACHE") or platformdirs.user_cache_dir("triton-builder")
    return Path(folder).expanduser().resolve()


@dataclass(frozen=True)
class Entry:
    folder: Path
    record: Record

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(folder, Record.model_validate_json((folder / "record.json").read_bytes()))

    def is_intact(self, digests: Digests) -> bool:
        return all(digests.file(self.folder / file) == digest for file, digest in self.record.files.items())


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digests = Digests(folder / "digests.json")

    @functools.cached_property
    def tool_digest(self) -> str | None:
        """Of this package's own files: a version number would miss an install from a branch."""
        return self.digests.tree(Path(__file__).parents[1])

    def find(self, key: str, world: World) -> Entry | str:
        """The entry that holds today, or else the reason why none does."""
        reasons = []
        for folder in sorted((self.folder / "models" / key).glob("*"), key=os.path.getmtime, reverse=True):
            try:
                entry, facts = Entry.read(folder), json.loads((folder / "facts.json").read_bytes())
                if _entry_id(entry.record, facts) != folder.name:
                    raise ValueError("the record or the facts were altered")
                if changed := world.first_change(facts):
                    reasons.append(f"{changed} changed")
                    continue
                if not entry.is_intact(self.digests):
                    raise ValueError("a file was altered")
            except (OSError, ValueError):
                shutil.rmtree(folder, ignore_errors=True)
                reasons.append("its cache entry was damaged")
            else:
                with suppress(OSError):
                    os.utime(folder)  # for `cache prune`
                return entry
        return reasons[0] if reasons else "the cache has no build with these settings and this checkpoint"

    def store(self, key: str, built: Path, record: Record, facts: Facts) -> Path:
        """Move a finished folder into the cache, in one step."""
        digests = {name: digest_file(path) for name, path in files_under(built).items()}
        record = record.model_copy(update={"files": digests})
        (built / "record.json").write_text(record.model_dump_json(), encoding="utf-8")
        (built / "facts.json").write_text(json.dumps(facts))
        folder = self.folder / "models" / key / _entry_id(record, facts)
        folder.parent.mkdir(parents=True, exist_ok=True)
        for name, digest in digests.items():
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


def _entry_id(record: Record, facts: Facts) -> str:
    return digest_of([record.model_dump(), facts])[:32]
