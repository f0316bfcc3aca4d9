"""Watches what a worker imports and reads, and turns that into the facts of a cache entry."""

import functools
import os
import re
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from triton_builder.cache.facts import (
    INTERPRETER,
    Facts,
    World,
    as_prefixes,
    installed_folders,
    native_files,
    what_is_at,
)

HUB_CACHE = re.compile(r"/(?P<kinds>models|datasets|spaces)--(?P<repository>[^/]+)(/(?P<part>[^/]+)/(?P<rest>.+))?")
BOOKKEEPING = re.compile(r"/__pycache__/|\.(dist|egg)-info/")
SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/run", "/sys")
UNSTABLE = "changed during the build"
EXISTENCE_TESTS = {os.path: ("exists", "lexists", "isfile", "isdir"), Path: ("exists", "is_file", "is_dir")}


def hub_home() -> Path:
    folder = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(folder).expanduser().absolute()


class Watcher:
    """An audit hook cannot be removed, so this belongs in a process that ends with the build."""

    def __init__(self, cache: Path, code_folders: list[Path]) -> None:
        self._started_ns = time.time_ns()
        self._code_folders = code_folders
        self._installed = installed_folders()
        # The key covers this package, and one fact the standard library.
        self._ignored = as_prefixes([cache, Path(__file__).parents[1], hub_home(), *SYSTEM_FOLDERS])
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

    def facts(self, world: World) -> Facts:
        modules = {os.path.abspath(file) for file in _module_files()}
        facts = {INTERPRETER: world.value(INTERPRETER)}
        for path in sorted((self._read - self._written) | modules):
            if self._matters(path):
                name = self._name(path, world, imported=path in modules)
                facts[name] = self._settled_value(world, name, [path])
        for path in sorted(self._listed.copy()):
            if self._matters(f"{path}/"):
                name = f"listing:{os.path.relpath(path, world.folder)}"
                facts[name] = self._settled_value(world, name, [path])
        for path in sorted(self._asked_about.keys() - self._written - self._made_folders):
            if self._matters(f"{path}/") and not path.startswith(self._installed):
                facts[f"exists:{os.path.relpath(path, world.folder)}"] = self._asked_about[path]
        for folder in self._code_folders:
            name = f"natives:{os.path.relpath(folder, world.folder)}"
            facts[name] = self._settled_value(world, name, native_files(folder))
        for path, found in self._hub_files("refs"):
            if os.path.isfile(path):
                facts[f"hub:{found['kinds']}/{_repository(found)}@{found['rest']}"] = Path(path).read_text().strip()
        return facts

    def hub_commits(self) -> dict[str, str]:
        return {_repository(found): found["rest"].partition("/")[0] for _, found in self._hub_files("snapshots")}

    def saw_data(self) -> bool:
        """Whether any file was read that could hold weights."""
        files = (path for path in self._read.copy() if self._matters(path) and not path.endswith(".py"))
        return bool(self.hub_commits()) or any(
            os.path.isfile(path) and not path.startswith(self._installed) for path in files
        )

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
        """Imports and libraries look into the user's folders too, in search of their own things."""
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            file = frame.f_code.co_filename
            if "importlib" in file or file.startswith((*self._installed, *self._ignored)):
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

    def _matters(self, path: str) -> bool:
        if path.startswith(self._ignored) or HUB_CACHE.search(path) or BOOKKEEPING.search(path):
            return False
        return path.startswith(self._installed) or not path.startswith(self._standard_library)

    def _name(self, path: str, world: World, *, imported: bool) -> str:
        if imported or path.startswith(self._installed):
            for root in sorted(world.import_path, key=len, reverse=True):
                relative = path.removeprefix(f"{root}/")
                if relative != path and world.find_module(relative) == path:
                    return f"module:{relative}"
        return f"file:{os.path.relpath(path, world.folder)}"

    def _settled_value(self, world: World, name: str, paths: Iterable[str | Path]) -> str | None:
        """A file saved during the build may not be the one that was read, so its fact must never hold."""
        value = world.value(name)
        touched = (
            os.path.exists(path) and max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns) >= self._started_ns
            for path in paths
        )
        return UNSTABLE if value and any(touched) else value

    def _hub_files(self, part: str) -> list[tuple[str, re.Match[str]]]:
        searched = ((path, HUB_CACHE.search(path)) for path in sorted(self._read | self._written))
        return [(path, found) for path, found in searched if found and found["part"] == part]


def _add(paths: set[str], path: object) -> None:
    if absolute := _absolute(path):
        paths.add(absolute)


def _absolute(path: object) -> str | None:
    """None for a descriptor or a stream."""
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None


def _module_files() -> list[str]:
    # Asking for __file__ itself would wake lazy modules.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str) and os.path.isfile(file)]


def _repository(found: re.Match[str]) -> str:
    return found["repository"].replace("--", "/")
