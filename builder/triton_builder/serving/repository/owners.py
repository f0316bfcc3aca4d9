"""Remembers which spec has built each model, so that one spec does not replace another's unasked.

The record lies beside the repository, and not in the manifests, which hold no paths.
"""

import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from triton_builder.core.errors import InputError
from triton_builder.core.manifest import Manifest
from triton_builder.serving.repository.publish import Repository
from triton_builder.spec.reader import MAPPING
from triton_builder.system.files import write_atomically


class Owners:
    def __init__(self, repository: Repository, spec: Path) -> None:
        self._file = repository.workspace / "owners.json"
        self._root = repository.root
        self._spec = os.path.relpath(spec, repository.root)  # so that a project can move
        self._specs: dict[str, str] = {}
        with suppress(OSError, ValueError):
            self._specs = dict(json.loads(self._file.read_bytes()))

    def is_own(self, name: str) -> bool:
        return self._specs.get(name) == self._spec

    def other_spec(self, name: str) -> str | None:
        """A spec that no longer exists has probably been renamed."""
        if name not in self._specs or self.is_own(name):
            return None
        spec = os.path.normpath(self._root / self._specs[name])
        return spec if os.path.isfile(spec) or os.path.basename(spec) == MAPPING else None

    def require_own(self, names: Collection[str], in_spec: Collection[str], published: Mapping[str, Manifest]) -> None:
        fix = "Rename it in this spec, or build into another --repository. To replace it all the same, pass --replace."
        for name in [name for name in names if name in published and not self.is_own(name)]:
            if other := self.other_spec(name):
                raise InputError(f"the repository's {name} was built from another spec, {other}", fix)
            # This holds where there is no record too, as in a copy of the repository.
            task = published[name]
            if task.task and task.calls[0] not in in_spec:
                raise InputError(f"the repository's {name} is a task over {task.calls[0]}, which this spec lacks", fix)

    def claim(self, names: Collection[str]) -> None:
        if not all(map(self.is_own, names)):
            self._specs |= dict.fromkeys(names, self._spec)
            write_atomically(self._file, json.dumps(self._specs, indent=1).encode())
