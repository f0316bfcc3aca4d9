"""The result of comparing one request of a task with transformers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from triton_builder.core.cases import Case, stacked
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import CheckError, at
from triton_builder.tasks.local_decoding import LocalTask


@dataclass(frozen=True)
class Compared:
    case: Case
    is_certain: bool  # no tie decides its text, so a server must give the very same
    errors: dict[str, float] = field(default_factory=dict)  # of what is computed on the way to the text
    is_usual: bool = False  # an ordinary request, which `bench` sends
    is_private: bool = False  # it is not published with the model: the user's own data, or one that a server may miss


def require_same_text(got: str, expected: str) -> None:
    if got != expected:
        raise CheckError(
            f"the task's text differs from that of transformers\n"
            f"  task:         {got!r:.300}\n  transformers: {expected!r:.300}",
            "No tie explains it, so the model's own generate does something that a task does not. Remove the task.",
        )


def merged_case(local: LocalTask, cases: Sequence[Case]) -> Compared:
    """Sends the cases as the rows of one request. They then share decoding steps, which must change no text."""
    inputs, expected = stacked([case.inputs for case in cases]), stacked([case.outputs for case in cases])
    with at("in a shared batch"):
        for name, got in local.answer(inputs).items():
            for text, wanted in zip(got.flat, expected[name].flat, strict=True):
                require_same_text(text.decode(), wanted.decode())
    return Compared(Case({BATCH: len(cases)}, inputs, expected, "a shared batch"), is_certain=True)
