"""What the rules find, and what `lint` returns."""

from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.contract import Frozen


@dataclass(frozen=True)
class Problem:
    code: str
    problem: str
    fix: str
    near: tuple[str, ...] = ()  # words that lead to its line in the config
    file: Path | None = None  # if it is not about the config
    line: int | None = None  # in that file


@dataclass(frozen=True)
class NotExamined:
    what: str


Result = Problem | NotExamined


class Finding(Frozen):
    model: str
    file: str  # relative to the repository
    line: int | None
    code: str
    problem: str
    fix: str


class LintReport(Frozen):
    repository: Path
    models: list[str]
    findings: list[Finding]
    not_examined: dict[str, list[str]]  # by model
