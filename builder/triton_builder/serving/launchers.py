"""Chooses how Triton is launched."""

from pathlib import Path
from typing import Literal

from triton_builder.serving.embedded import Embedded
from triton_builder.serving.server import Launcher

ServerChoice = Literal["auto", "embedded"]


def choose_launcher(choice: ServerChoice, cache: Path) -> Launcher:
    return Embedded(cache)
