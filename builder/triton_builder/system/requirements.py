"""Checks a Python model's `requirements` against the packages that are installed."""

import importlib.metadata
import shlex
from collections.abc import Sequence

from packaging.requirements import InvalidRequirement, Requirement

from triton_builder.core.errors import MachineError


def require_installed(model: str, requirements: Sequence[str]) -> None:
    if unmet := {line: problem for line in requirements if (problem := _problem(line))}:
        raise MachineError(
            f"{model} requires {'; '.join(f'{line}, {problem}' for line, problem in unmet.items())}",
            f"pip install {shlex.join(unmet)}",
        )


def _problem(line: str) -> str | None:
    try:
        wanted = Requirement(line)
    except InvalidRequirement:
        return None  # a path or a bare URL, which names no package
    # The server gives Python models a NumPy of their own.
    if wanted.name.lower() == "numpy" or (wanted.marker and not wanted.marker.evaluate()):
        return None
    try:
        version = importlib.metadata.version(wanted.name)
    except importlib.metadata.PackageNotFoundError:
        return "which is not installed"
    return None if wanted.specifier.contains(version, prereleases=True) else f"and {version} is installed"
