"""Watches what a worker imports and reads, and turns that into the facts of a cache entry."""

import functools
import os
import re
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from triton_builder.system.cache.facts import (
    INTERPRETER,
    VARIABLE,
    Facts,
    MachineState,
    as_prefixes,
    installed_folders,
    native_files,
    what_is_at,
)
from triton_builder.system.cache.hub_reads import HubReads, hub_reads
from triton_builder.system.files import PACKAGE

BOOKKEEPING = re.compile(r"/__pycache__/|\.(dist|egg)-info/")
SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/run", "/sys")
CACHE_PARTS = ("artifacts", "digests.json", "downloads", "hints", "scratch", "timings")  # those that a worker reads
# These read hundreds of variables that tune their own work, and differ between any two machines.
RUNTIMES = (
    "huggingface_hub",
    "importlib",
    "nemo",
    "onnxruntime",
    "tempfile",
    "torch",
    "transformers",
    "triton_builder",
)
UNSTABLE = "changed during the build"
EXISTENCE_TESTS = {os.path: ("exists", "lexists", "isfile", "isdir"), Path: ("exists", "is_file", "is_dir")}


class Watcher:
    """Records what a build reads. Use it in a process that ends with the build: an audit hook cannot be removed."""

    def __init__(
        self,
        cache: Path,
        code_folders: list[Path],
        downloads: Collection[Path] = (),
        packages: Collection[str] = (),
        *,
        native_reads: bool = True,
    ) -> None:
        """`downloads` are files that the key covers. `packages` are installed ones that hold a factory.

        `native_reads` says that the user's code runs, and may have a native library read files beside it.
        """
        self._native_reads = native_reads
        self._started_ns = time.time_ns()
        self._code_folders, self._packages = code_folders, packages
        self._installed = installed_folders()
        self._package = as_prefixes([PACKAGE])  # the key covers it, and one fact the standard library
        own: list[str | Path] = [*downloads, *(cache / part for part in CACHE_PARTS), *SYSTEM_FOLDERS]
        self._ignored = (*self._package, *as_prefixes(own))
        self._variables: set[str] = set()
        self._standard_library = as_prefixes([sysconfig.get_path("stdlib")])
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._listed: set[str] = set()
        self._made_folders: set[str] = set()
        self._asked_about: dict[str, str | None] = {}  # what was there at the time

    def start(self) -> None:
        import safetensors
        import torch

        sys.addaudithook(self._audit)
        # These two open files in native code, which raises no audit event.
        for module, name in ((safetensors, "safe_open"), (torch.jit, "load")):
            setattr(module, name, self._watching(getattr(module, name)))
        # Nor is there an event for these.
        for owner, names in EXISTENCE_TESTS.items():
            for name in names:
                setattr(owner, name, self._noting_answers(getattr(owner, name)))
        for name in ("__getitem__", "__iter__"):  # every way to read os.environ leads to one of these
            setattr(type(os.environ), name, self._noting_variables(getattr(type(os.environ), name)))

    def facts(self, state: MachineState) -> Facts:
        modules = {os.path.abspath(file) for file in _module_files()}
        hub = hub_reads(self._read | self._written)
        facts = {INTERPRETER: state.value(INTERPRETER), **hub.facts}
        for variable in ["*"] if "*" in self._variables else sorted(self._variables):
            facts[VARIABLE + variable] = state.value(VARIABLE + variable)
        for path in self._relevant((self._read - self._written) | modules, hub):
            name = self._name(path, state, imported=path in modules)
            facts[name] = self._settled_value(state, name, [path])
        for path in self._relevant(self._listed, hub):
            name = f"listing:{os.path.relpath(path, state.folder)}"
            facts[name] = self._settled_value(state, name, [path])
        for path in self._relevant(self._asked_about.keys() - self._written - self._made_folders, hub):
            if not path.startswith(self._installed):
                facts[f"exists:{os.path.relpath(path, state.folder)}"] = self._asked_about[path]
        for folder in self._code_folders if self._native_reads else ():
            name = f"natives:{os.path.relpath(folder, state.folder)}"
            facts[name] = self._settled_value(state, name, native_files(folder))
        return facts

    def hub_commits(self) -> dict[str, str]:
        return hub_reads(self._read | self._written).commits

    def saw_data(self) -> bool:
        """Whether any file was read that could hold weights."""
        hub = hub_reads(self._read | self._written)
        files = (path for path in self._relevant(self._read, hub) if not path.endswith(".py"))
        return bool(hub.commits) or any(os.path.isfile(path) and not path.startswith(self._installed) for path in files)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            overwrites = arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
            _add(self._written if overwrites else self._read, arguments[0])
        elif event == "os.rename":
            _add(self._written, arguments[1])
        elif event == "os.mkdir":
            _add(self._made_folders, arguments[0])
        elif event in ("os.listdir", "os.scandir") and self._user_is_asking():
            _add(self._listed, "." if arguments[0] is None else arguments[0])

    def _user_is_asking(self) -> bool:
        """Whether the user's code made this call. Imports and libraries search the user's folders too."""
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            file = frame.f_code.co_filename
            if "importlib" in file or file.startswith((*self._installed, *self._package)):
                return False
            if not file.startswith(("<", *self._standard_library)):
                return True
        return False

    def _watching(self, reader: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(reader, updated=())
        def watched(*arguments: Any, **keywords: Any) -> Any:
            _add(self._read, arguments[0] if arguments else keywords.get("filename") or keywords.get("f"))
            return reader(*arguments, **keywords)

        return watched

    def _noting_answers(self, test: Callable[..., bool]) -> Callable[..., bool]:
        @functools.wraps(test)
        def noted(*arguments: Any, **keywords: Any) -> bool:
            if arguments and self._user_is_asking() and (path := _absolute(arguments[0])):
                self._asked_about.setdefault(path, what_is_at(path))
            return test(*arguments, **keywords)

        return noted

    def _noting_variables(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def noted(environment: object, *name: Any) -> Any:
            if self._read_for_user():
                self._variables.add(os.fsdecode(name[0]) if name else "*")
            return read(environment, *name)

        return noted

    def _read_for_user(self) -> bool:
        """Whether the user's code reads the variable, directly or through a library such as OmegaConf."""
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
            is_library = file.startswith(("<", *self._package, *self._installed, *self._standard_library))
            if package in RUNTIMES and is_library:
                return False
            if package in self._packages or not is_library:
                return True
        return False

    def _relevant(self, paths: Iterable[str], hub: HubReads) -> list[str]:
        """Returns the paths that need a fact.

        A project may lie inside an ignored folder, so the innermost folder decides.
        """
        ignored, code = (*self._ignored, *as_prefixes(hub.own_paths)), as_prefixes(self._code_folders)

        def matters(path: str) -> bool:
            if BOOKKEEPING.search(path) and not path.endswith(".py/"):
                return False
            around = ignored if path.startswith(self._installed) else (*ignored, *self._standard_library)
            if not path.startswith(around):
                return True
            return max((folder for folder in (*code, *around) if path.startswith(folder)), key=len) in code

        return [path for path in sorted(paths) if matters(os.path.join(path, ""))]

    def _name(self, path: str, state: MachineState, *, imported: bool) -> str:
        if imported or path.startswith(self._installed):
            for root in sorted(state.import_path, key=len, reverse=True):
                relative = path.removeprefix(f"{root}/")
                if relative != path and state.find_module(relative) == path:
                    return f"module:{relative}"
        return f"file:{os.path.relpath(path, state.folder)}"

    def _settled_value(self, state: MachineState, name: str, paths: Iterable[str | Path]) -> str | None:
        """Returns a fact's value, or one that never matches if a file changed during the build.

        Such a file may no longer be the one that was read.
        """
        value = state.value(name)
        touched = (
            os.path.exists(path) and max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns) >= self._started_ns
            for path in paths
        )
        return UNSTABLE if value and any(touched) else value


def _add(paths: set[str], path: object) -> None:
    if absolute := _absolute(path):
        paths.add(absolute)


def _absolute(path: object) -> str | None:
    """Returns the absolute path, or None for a descriptor or a stream."""
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None


def _module_files() -> list[str]:
    # Asking for __file__ itself would load lazy modules.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str) and os.path.isfile(file)]
