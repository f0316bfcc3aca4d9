"""OpenAI's /v1/embeddings, over `embed`."""

import base64
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from .fields import Body, Count, Text, Texts, many_numbers
from .triton import Connected

router = APIRouter(tags=["OpenAI"])


class EmbeddingsRequest(Body):
    model: str
    input: Texts = Field(description="Texts, or for a task that takes images, data URLs.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: Text | None = Field(None, description="One of the model's prompts, such as `query`.")
    user: str | None = Field(None, description="Not used.")


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingsRequest, triton: Connected) -> Response:
    task = await triton.task(body.model, "embed")
    answers = await triton.answers(
        task,
        body.input,
        dimensions=body.dimensions,
        prompt_name=body.prompt_name,
        return_num_input_tokens=True if task.medium == "text" else None,
    )
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(answer["embedding"], body.encoding_format)}
        for index, answer in enumerate(answers)
    ]
    tokens = sum(answer["num_input_tokens"].item() for answer in answers if "num_input_tokens" in answer)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return many_numbers({"object": "list", "model": task.name, "data": data, "usage": usage})


def _encoded(vector: Any, encoding_format: str) -> Any:
    return base64.b64encode(vector.tobytes()).decode() if encoding_format == "base64" else vector.tolist()
