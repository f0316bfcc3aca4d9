"""Times the tokens of a `generate` task, by asking it for a stream."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from triton_builder.core.cases import Arrays, as_bytes
from triton_builder.core.manifest import Manifest
from triton_builder.serving.client import Client, Request

TEXT, TOKENS = "text_output", "num_output_tokens"


class Stream(NamedTuple):
    responses: list[Any]
    first_at: float  # when its first text came
    first_tokens: int  # a piece may have several, since an unfinished character is held back
    tokens: int


def can_stream(manifest: Manifest, requests: Sequence[Arrays]) -> bool:
    """A stream takes one prompt."""
    is_single = all(len(array) == 1 for inputs in requests for array in inputs.values())
    return manifest.task == "generate" and is_single


def as_stream(inputs: Arrays) -> Arrays:
    return inputs | dict.fromkeys(["stream", f"return_{TOKENS}"], np.array([[True]]))


async def receive(client: Client, request: Request) -> Stream:
    timed = [(perf_counter(), response) async for response in client.responses(request)]
    counts = [int(response.as_numpy(TOKENS).item()) for _, response in timed]
    return Stream([response for _, response in timed], timed[0][0], counts[0], sum(counts))


def whole_answer(pieces: Arrays) -> Arrays:
    """Returns what the request would have got without a stream."""
    last = {name: array[:, -1:] for name, array in pieces.items()}
    return last | {TEXT: as_bytes([[b"".join(pieces[TEXT].flat)]]), TOKENS: pieces[TOKENS].sum(1, np.int32)[:, None]}
