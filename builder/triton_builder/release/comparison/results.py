"""What `diff` returns and saves, and what `deploy` shows of it."""

from typing import Literal

from triton_builder.core.contract import Frozen

FORMAT_VERSION = 1


class OutputChange(Frozen):
    """A measure that does not apply to the output is None."""

    name: str
    rows: int
    is_within_tolerance: bool
    error: float | None = None  # the largest; for integers, the share that differs
    cosine: float | None = None  # the least
    flipped: int | None = None  # rows whose best class is another
    changed_ranks: int | None = None  # rows whose place among all the scores is another
    changed_texts: int | None = None
    word_error_rate: float | None = None
    problem: str | None = None  # why the answers have no such measures, as when their shapes differ

    def __str__(self) -> str:
        parts = [
            self.problem,
            None if self.error is None else f"error {self.error:.2g}",
            None if self.cosine is None else f"cosine {self.cosine:.4f}",
            None if self.flipped is None else f"{self.flipped} of {self.rows} labels flipped",
            None if self.changed_ranks is None else f"{self.changed_ranks} of {self.rows} ranks changed",
            None if self.changed_texts is None else f"{self.changed_texts} of {self.rows} texts changed",
            f"word error rate {self.word_error_rate:.1%}" if self.word_error_rate else None,
        ]
        return f"{self.name}: {', '.join(filter(None, parts))}"


class MovedRequest(Frozen):
    request: str
    output: str
    change: str


class ModelChange(Frozen):
    name: str
    status: Literal["same", "changed", "added", "removed", "not compared"]
    tolerance: float | None = None
    requests: int = 0  # that both sides answered
    contract: list[str] = []  # what has changed in it
    breaks: list[str] = []  # the changes that fail requests which the old side answers
    outputs: list[OutputChange] = []
    moved_most: list[MovedRequest] = []
    notes: list[str] = []


class DiffReport(Frozen):
    format_version: int = FORMAT_VERSION
    old: str
    new: str
    models: list[ModelChange]
    failures: list[str]  # any makes the command exit with 1
