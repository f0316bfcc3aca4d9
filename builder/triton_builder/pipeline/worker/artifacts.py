"""Runs a model's export and compile steps, or takes their results from the cache."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Artifact
from triton_builder.pipeline.tasks import StepName
from triton_builder.system.cache.facts import Facts, MachineState
from triton_builder.system.cache.store import ARTIFACT, Entry, EntryStore
from triton_builder.system.digests import digest_file, digest_of
from triton_builder.system.files import files_under

log = logging.getLogger(__name__)


class ArtifactSteps:
    """Runs or reuses steps. New results stay in scratch until `store`, so their dependencies are collected once."""

    def __init__(self, store: EntryStore[Artifact], state: MachineState | None, scratch: Path) -> None:
        """With no `state`, nothing is reused."""
        self._store, self._state, self._scratch = store, state, scratch
        self._new: list[tuple[str, Entry[Artifact]]] = []
        self.ran: dict[StepName, None] = {}
        self.inherited_facts: dict[str, str | None] = {}  # the dependencies of the reused results

    def cached(self, key: str, inputs: object) -> Entry[Artifact] | None:
        """Returns the step's cached result, which may be a failure. `inputs` are those that the key does not cover."""
        if self._state is None:
            return None
        digest = digest_of(inputs)
        found = self._store.find(key, self._state, lambda artifact: artifact.made_from == digest)
        return found if isinstance(found, Entry) else None

    def run(self, step: StepName, key: str, inputs: object, make: Callable[[Path], Artifact]) -> Entry[Artifact]:
        """Runs or reuses a step. A failure is recorded and raised but never reused, since it may be transient (OOM)."""
        if (found := self.cached(key, inputs)) and not found.record.failure:
            self.inherited_facts |= found.facts()
            return found
        self.ran[step] = None
        folder = self._new_folder()
        try:
            artifact = make(folder / ARTIFACT)
        except CheckError as error:
            failed = Artifact(failure=error.message, made_from=digest_of(inputs))
            self._new.append((key, Entry(self._new_folder(), failed)))
            raise
        files = {name: digest_file(path) for name, path in files_under(folder).items()}
        entry = Entry(folder, artifact.model_copy(update={"made_from": digest_of(inputs), "files": files}))
        self._new.append((key, entry))
        return entry

    def store(self, facts: Facts) -> None:
        for key, entry in self._new:
            self._store.store(key, entry.folder, entry.record, facts)

    def _new_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch), "entry")
        (folder / ARTIFACT).mkdir(parents=True)
        return folder
