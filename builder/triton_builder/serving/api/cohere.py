"""Cohere's /v1/rerank and /v2/rerank, over `rerank`."""

import uuid
from typing import Annotated, Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field

from .errors import bad_field
from .fields import MAX_ITEMS, Body, Count, Text, only
from .triton import Connected, Task, Triton

router = APIRouter(tags=["Cohere"])


class Document(Body, extra="allow"):
    """Its other fields come back with it."""

    text: Text


def _as_document(given: Any) -> Any:
    return {"text": given} if isinstance(given, str) else given


class RerankRequest(Body):
    model: str | None = Field(None, description="Default: the server's only rerank task.")
    query: Text
    documents: list[Annotated[Document, BeforeValidator(_as_document, json_schema_input_type=str | Document)]] = Field(
        max_length=MAX_ITEMS
    )
    top_n: Count | None = None
    return_documents: bool = False
    rank_fields: Annotated[list[str], only(["text"])] = ["text"]
    prompt_name: Text | None = Field(None, description="One of the model's prompts.")


@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankRequest, triton: Connected) -> JSONResponse:
    task = await triton.task(body.model, "rerank") if body.model else await _only_reranker(triton)
    texts = [document.text for document in body.documents]
    answers = await triton.answers(task, texts, main="text", query=body.query, prompt_name=body.prompt_name)
    results = [{"index": index, "relevance_score": one["score"].item()} for index, one in enumerate(answers)]
    best = sorted(results, key=lambda result: -result["relevance_score"])[: body.top_n]
    if body.return_documents:
        best = [result | {"document": body.documents[result["index"]].model_dump()} for result in best]
    return JSONResponse({"id": str(uuid.uuid4()), "results": best, "meta": {}})


async def _only_reranker(triton: Triton) -> Task:
    tasks = [task for task in await triton.tasks() if task.kind == "rerank"]
    if len(tasks) != 1:
        raise bad_field("model", f"name one of this server's {len(tasks)} rerank tasks")
    return tasks[0]
