"""Imports the user's code, and reports its failures by the user's own file and line."""

import errno
import importlib
import importlib.machinery
import importlib.util
import itertools
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, ModuleType

from triton_builder.core.errors import Bug, BuilderError, MachineError, install_hint
from triton_builder.sources.eager.device import require_working_device
from triton_builder.system.cache.facts import as_prefixes, installed_folders
from triton_builder.system.files import PACKAGE

LIBRARIES = (*installed_folders(), *as_prefixes([sysconfig.get_path("stdlib"), PACKAGE]))


def is_library(path: str) -> bool:
    return path.startswith(LIBRARIES)


class SourceOnlyLoader(importlib.machinery.SourceFileLoader):
    """Ignores bytecode. Python trusts a .pyc if the source's size and second match, so it can miss a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def ignore_users_bytecode() -> None:
    def finder(path: str) -> importlib.machinery.FileFinder:
        if is_library(os.path.join(path, "")) or not os.path.isdir(path):
            raise ImportError
        return importlib.machinery.FileFinder(
            path,
            (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
            (SourceOnlyLoader, importlib.machinery.SOURCE_SUFFIXES),
            (importlib.machinery.SourcelessFileLoader, importlib.machinery.BYTECODE_SUFFIXES),
        )

    sys.path_hooks.insert(0, finder)
    sys.path_importer_cache.clear()


def import_file(path: Path) -> ModuleType:
    """Import a file as if it were run from its own folder, even if another folder has modules of the same names."""
    _unload_shadowed_modules(path.parent)
    sys.path.insert(0, str(path.parent))
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents))
    if packages and re.search(r"^\s*from \.", path.read_text(errors="replace"), re.MULTILINE):
        root = packages[-1].parent  # relative imports work only as a part of the package
        _unload_shadowed_modules(root)
        sys.path.insert(0, str(root))
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    known = sys.modules.get(path.stem)
    if known and getattr(known, "__file__", None) == str(path):
        return known
    name = f"{path.stem}_factory" if known else path.stem
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceOnlyLoader(name, str(path)))
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _unload_shadowed_modules(folder: Path) -> None:
    for package in [name for name in sys.modules if "." not in name]:
        own = next(
            (path for path in (folder / package / "__init__.py", folder / f"{package}.py") if path.exists()), None
        )
        loaded = own and getattr(sys.modules[package], "__file__", None)
        if loaded and loaded != str(own) and not is_library(loaded):
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]


@contextmanager
def reported_as(kind: type[BuilderError], what: str, fix: str = "") -> Iterator[None]:
    """Turn whatever the user's code, or torch on its behalf, raises into one of our errors."""
    try:
        yield
    except (BuilderError, Bug):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if os.path.isfile(frame.filename) and not is_library(frame.filename)]
        place = f" ({os.path.relpath(own[-1].filename)}:{own[-1].lineno})" if own else ""
        require_working_device(message := f"{what}: {_cause(error)}{place}")
        if install := install_hint(error):
            raise MachineError(message, install) from error
        raise kind(message, fix) from error


def _cause(error: BaseException) -> str:
    # torch's exporters wrap the real error in pages of advice.
    while type(error).__module__.startswith("torch.onnx") and error.__cause__:
        error = error.__cause__
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    # TorchScript's interpreter puts its own traceback ahead of the cause.
    line = lines[-1] if "TorchScript interpreter" in lines[0] else f"{type(error).__name__}: {lines[0]}"
    return re.sub(r"Load model from .*? failed:", "", line).rstrip(": ")[:500]  # a scratch path
