"""Checks pip requirements against the packages that are installed."""

import importlib.metadata
import shlex
from collections.abc import Iterable, Mapping

from packaging.requirements import InvalidRequirement, Requirement

from triton_builder.core.errors import MachineError


def require_installed(requirements: Mapping[str, Iterable[str]]) -> None:
    """Takes each model's requirements, and names all that are missing at once."""
    problems: dict[str, str] = {}
    for model, lines in requirements.items():
        for line, problem in unmet(lines).items():
            problems.setdefault(line, f"{model} requires {line}, {problem}")
    if problems:
        raise MachineError("; ".join(problems.values()), install_command(problems))


def unmet(requirements: Iterable[str]) -> dict[str, str]:
    """Returns what is wrong with each requirement that is not met."""
    return {line: problem for line in requirements if (problem := _problem(line))}


def install_command(requirements: Iterable[str]) -> str:
    return f"pip install {shlex.join(requirements)}"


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
