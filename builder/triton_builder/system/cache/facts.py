"""Looks up the current values of facts: what a build observed of its machine, as `kind:name -> value`.

module:torch/nn/init.py   digest of the file that an import would find
file:../data/mean.json    digest of a file, relative to the spec; None if it is absent
exists:adapter.pt         'file' or 'folder'; None if it is absent
listing:shards            digest of the names in a folder
natives:.                 digest of a folder's files in formats that native code reads, unseen by Python
hub:models/org/name@main  the commit of a Hugging Face revision
variable:SCALE            digest of an environment variable; None if it is not set. `variable:*` is all of them
    interpreter:Python        its version, and the processor's architecture

No name holds a machine's path, so an entry also serves a checkout elsewhere.
"""

import functools
import logging
import os
import platform
import site
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from triton_builder.core.errors import InputError, MachineError
from triton_builder.system.digests import Digests, digest_of
from triton_builder.system.network import USE_LAST_DOWNLOAD, is_offline

log = logging.getLogger(__name__)

Facts = Mapping[str, str | None]

INTERPRETER = "interpreter:Python"
VARIABLE = "variable:"
NATIVE_FORMATS = (".arrow", ".db", ".gguf", ".h5", ".hdf5", ".model", ".onnx", ".parquet", ".sqlite", "tokenizer.json")


class MachineState:
    """Looks up the current value of each fact."""

    def __init__(
        self, folder: Path, import_path: Sequence[str], digests: Digests, variables: Mapping[str, str] | None = None
    ) -> None:
        self._variables = variable_digests() if variables is None else variables
        self.folder = folder
        self.import_path = import_path
        self._digests = digests
        self._values: dict[str, str | None] = {}
        self._roots: dict[str, list[str]] = {}

    def first_change(self, facts: Facts) -> str | None:
        """Names the first fact whose value has changed, or returns None."""
        return next((_label(fact) for fact, value in facts.items() if self.value(fact) != value), None)

    def unset_elsewhere(self, facts: Facts) -> list[str]:
        """Returns the variables that are set here, but were unset when a container or node build read them."""
        unset = (fact for fact, value in facts.items() if fact.startswith(VARIABLE) and value is None)
        return [fact.removeprefix(VARIABLE) for fact in unset if self.value(fact)]

    def value(self, fact: str) -> str | None:
        if fact not in self._values:
            self._values[fact] = self._look_up(fact)
        return self._values[fact]

    def is_users(self, fact: str) -> bool:
        """Whether a fact is about the project, as opposed to what is installed on the machine."""
        kind, _, name = fact.partition(":")
        if kind != "module":
            return kind != "interpreter"
        places = self._places_of(name)
        return any(os.path.isfile(path) for path in places if not path.startswith(installed_folders()))

    def has(self, fact: str) -> bool:
        """Whether the file, folder or variable that a fact is about exists here."""
        kind, _, name = fact.partition(":")
        return os.path.isdir(self.folder / name) if kind in ("listing", "natives") else self.value(fact) is not None

    def find_module(self, relative: str) -> str | None:
        return next(filter(os.path.isfile, self._places_of(relative)), None)

    def _places_of(self, relative: str) -> list[str]:
        package = relative.partition("/")[0]
        if package not in self._roots:
            self._roots[package] = [root for root in self.import_path if os.path.exists(f"{root}/{package}")]
        return [f"{root}/{relative}" for root in self._roots[package]]

    def _look_up(self, fact: str) -> str | None:
        kind, _, name = fact.partition(":")
        if kind == "module":
            return next(filter(None, map(self._digests.file, self._places_of(name))), None)
        if kind == "interpreter":
            return f"{platform.python_version()} {platform.machine()}"
        if kind == "variable":
            return digest_of(sorted(self._variables.values())) if name == "*" else self._variables.get(name)
        if kind == "hub":
            return _hub_commit(name)
        path = Path(os.path.normpath(self.folder / name))
        if kind == "file":
            return self._digests.file(path)
        if kind == "exists":
            return what_is_at(path)
        if kind == "listing":
            return digest_of([entry.name for entry in visible_entries(path)])
        return digest_of({file.name: self._digests.file(file) for file in native_files(path)})


class HostState(MachineState):
    """Checks a container's cache entries from its host, which shares only the project's files with it."""

    def first_change(self, facts: Facts) -> str | None:
        return super().first_change({fact: value for fact, value in facts.items() if self._is_shared(fact)})

    def _is_shared(self, fact: str) -> bool:
        kind, _, name = fact.partition(":")
        if kind in ("file", "exists", "listing"):  # but not a path such as /opt, which the container has its own of
            return os.path.commonpath([self.folder, os.path.normpath(self.folder / name)]) != os.sep
        return kind != "variable" and self.is_users(fact)


def _label(fact: str) -> str:
    kind, _, name = fact.partition(":")
    if kind == "variable":
        return "the environment" if name == "*" else f"the variable {name}"
    return name


@functools.cache
def installed_folders() -> tuple[str, ...]:
    return as_prefixes([*site.getsitepackages(), site.getusersitepackages()])


def as_prefixes(folders: Iterable[str | Path]) -> tuple[str, ...]:
    return tuple(os.path.join(folder, "") for folder in folders)


def what_is_at(path: str | Path) -> str | None:
    return "folder" if os.path.isdir(path) else "file" if os.path.exists(path) else None


def visible_entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.glob("[!.]*") if entry.name != "__pycache__")


def native_files(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.name.endswith(NATIVE_FORMATS)]


def _hub_commit(name: str) -> str | None:
    try:
        from triton_builder.system.storage.hub_client import HubClient
    except ImportError:
        return None
    kinds, _, rest = name.partition("/")
    repository, _, revision = rest.partition("@")
    client = HubClient(repository, kinds.removesuffix("s"))
    if is_offline() or client.is_offline:
        return client.downloaded_commit(revision)
    try:
        return client.look_up(revision)[0]
    except MachineError as error:
        raise MachineError(f"{error.message}, so {repository} may have changed", USE_LAST_DOWNLOAD) from error
    except InputError as error:  # as for a private model, whose token only the factory has
        log.debug("%s", error.message)
        return client.downloaded_commit(revision)


def variable_digests() -> dict[str, str]:
    """Returns a digest of each environment variable. The value may be a secret, so it is never stored."""
    return {name: digest_of([name, value]) for name, value in os.environ.items()}
