"""The result of comparing one request of a task with its library."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from triton_builder.core.cases import OPEN_END, Arrays, Case, stacked
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import CheckError, at
from triton_builder.verification.judging import Mismatch, Standard, compare
from triton_builder.verification.verdict import Result

ROWS_MIX = "Each row is right alone, so the model's rows affect each other. Set the max of its batch to 1."


@dataclass(frozen=True)
class Compared:
    case: Case  # with what a server must answer: a text only up to the first tie
    errors: dict[str, float] = field(default_factory=dict)  # also of what is computed on the way to the answer
    is_usual: bool = False  # an ordinary request, which `bench` sends
    is_private: bool = False  # it is not published with the model, as the user's own data

    @property
    def has_tie(self) -> bool:
        return any(text.endswith(OPEN_END) for text in self._texts)

    @property
    def proves_nothing(self) -> bool:
        """Whether a tie decides its text from the start."""
        return OPEN_END in self._texts

    @property
    def results(self) -> list[Result]:
        if self.proves_nothing:
            return [Result(self.case, name, "text", "not compared") for name in self.case.outputs]
        errors = dict.fromkeys(self.case.outputs, 0.0) | self.errors
        return [Result(self.case, name, "error", "passed", error) for name, error in errors.items()]

    @property
    def _texts(self) -> list[bytes]:
        return [text for array in self.case.outputs.values() if array.dtype.kind == "O" for text in array.flat]


def up_to_tie(text: str, before_tie: str | None) -> bytes:
    """Returns a text to expect. If it was spelt up to a tie as `before_tie`, anything may follow that part."""
    if before_tie is None:
        return text.encode()
    shared = os.path.commonprefix([text, before_tie])  # noqa: RUF071 - by characters, as meant
    return shared.rstrip().encode() + OPEN_END


def errors_against(got: Arrays, expected: Arrays, standard: Standard, fix: Callable[[], str]) -> dict[str, float]:
    """Returns the error of each output, or raises CheckError with what `fix` finds to say."""
    try:
        return compare(got, expected, standard)
    except Mismatch as mismatch:
        message = f"the task and its library give different answers: {mismatch}"
        raise CheckError(message, fix(), code=mismatch.result.code) from None


def merged_case(answer: Callable[[Arrays], Arrays], cases: Sequence[Case], standard: Standard) -> Compared:
    """Sends the cases as the rows of one request, which must change no answer."""
    inputs, expected = stacked([case.inputs for case in cases]), stacked([case.outputs for case in cases])
    with at("in a shared batch"):
        errors = errors_against(answer(inputs), expected, standard, lambda: ROWS_MIX)
    return Compared(Case({BATCH: len(cases)}, inputs, expected, "a shared batch"), errors)
