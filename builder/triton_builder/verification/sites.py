"""Where in the user's model the running operation was called."""

import os
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

from triton_builder.sources.eager.user_code import is_library
from triton_builder.system.cache.facts import as_prefixes
from triton_builder.system.files import PACKAGE

MACHINERY = as_prefixes([Path(torch.__file__).parent, PACKAGE])


@dataclass(frozen=True)
class Site:
    line: str  # file.py:12
    module: str  # the attribute path of the module that was running; empty for the outermost

    def __str__(self) -> str:
        return f"{self.line} (in '{self.module}')" if self.module else self.line


def current_site(module_names: Mapping[int, str]) -> Site:
    """The names are by each module's id."""
    places = [(frame.f_code.co_filename, line) for frame, line in callers()]
    own = next(((file, line) for file, line in places if not is_library(file)), places[0])
    lines = dict.fromkeys(f"{_short(file)}:{line}" for file, line in (places[0], own))
    selves = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return Site(", called from ".join(lines), next((module_names[key] for key in selves if key in module_names), ""))


def callers() -> list[tuple[FrameType, int]]:
    """The stack from the inside out, without torch and this package."""
    frames = list(traceback.walk_stack(sys._getframe()))
    return [
        (frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith((*MACHINERY, "<"))
    ] or frames


def _short(file: str) -> str:
    """Notes keep it, so it holds no machine's path."""
    relative = os.path.relpath(file)
    return os.path.basename(file) if is_library(file) or relative.startswith("..") else relative
