"""The list of tasks. Each has a module of its name in `tasks/kinds/`, which is too heavy to import for a spec."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from triton_builder.spec.criteria import Criteria

Medium = Literal["text", "image", "audio"]


@dataclass(frozen=True)
class TaskKind:
    summary: str
    media: tuple[Medium, ...]  # among several, the inputs of its model decide
    keys: Collection[str]  # the spec's keys that it reads, beyond those of every task
    text_inputs: tuple[str, ...] = ("text",)
    runs_once: bool = True  # it can serve a model that runs once on each row
    decodes: bool = False  # it can serve a decoder
    packages: Collection[str] = ()  # what its reference for texts needs, beyond transformers
    criteria: Criteria | None = None  # what it asks of a model in 8 bits


SENTENCE_TRANSFORMERS = "sentence-transformers>=6.3"
# What a decoding task asks in 8 bits: of its decoder's logits, and of the tensors on the way there.
NEXT_TOKEN = Criteria(divergence=0.05, top_k=1, agreement=0.8)
INNER_STATE = Criteria(norm_error=0.15)
PROMPT_KEYS = ("prompts", "default_prompt_name")
TASK_KINDS = {
    "embed": TaskKind(
        "a text or an image in, its vector out",
        media=("text", "image"),
        keys=("output", "truncate", *PROMPT_KEYS),
        packages=(SENTENCE_TRANSFORMERS,),
        criteria=Criteria(cosine=0.99),
    ),
    "classify": TaskKind(
        "a text or a file in, its label and scores out",
        media=("text", "image", "audio"),
        keys=("output", "truncate", "activation"),
        criteria=Criteria(top_k=1),
    ),
    "rerank": TaskKind(
        "a query and a text in, their score out",
        media=("text",),
        keys=("output", "truncate", "activation", *PROMPT_KEYS),
        text_inputs=("query", "text"),
        packages=(SENTENCE_TRANSFORMERS,),
    ),
    "tag": TaskKind("a text in, its entities out", media=("text",), keys=("output", "truncate")),
    "detect": TaskKind("an image in, its objects out", media=("image",), keys=()),
    "generate": TaskKind(
        "a prompt or a chat in, its continuation out",
        media=("text",),
        keys=("generation", "truncate"),
        text_inputs=("text_input",),
        runs_once=False,
        decodes=True,
    ),
    "transcribe": TaskKind(
        "an audio file in, its text out", media=("audio",), keys=("output", "generation"), decodes=True
    ),
}
