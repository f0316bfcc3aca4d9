"""Finds the line and sub-module of the user's model that called the running operation."""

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
CALLED_FROM = ", called from "


@dataclass(frozen=True)
class Site:
    line: str  # file.py:12
    module: str  # the attribute path of the module that was running; empty for the outermost

    @property
    def lines(self) -> list[str]:
        return self.line.split(CALLED_FROM)

    def __str__(self) -> str:
        return f"{self.line} (in '{self.module}')" if self.module else self.line


def current_site(module_names: Mapping[int, str]) -> Site:
    """Returns the site of the running operation. `module_names` maps each module's id to its name."""
    places = [(frame.f_code.co_filename, line) for frame, line in callers()]
    own = next(((file, line) for file, line in places if not is_library(file)), places[0])
    lines = dict.fromkeys(f"{_short(file)}:{line}" for file, line in (places[0], own))
    selves = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return Site(CALLED_FROM.join(lines), next((module_names[key] for key in selves if key in module_names), ""))


def callers() -> list[tuple[FrameType, int]]:
    """Returns the stack's frames, innermost first, without those of torch and this package."""
    frames = list(traceback.walk_stack(sys._getframe()))
    return [
        (frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith((*MACHINERY, "<"))
    ] or frames


def _short(file: str) -> str:
    """Returns a relative path or a file name. Notes store it, so it must hold no machine-specific path."""
    relative = os.path.relpath(file)
    return os.path.basename(file) if is_library(file) or relative.startswith("..") else relative
