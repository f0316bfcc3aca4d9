"""/models/NAME, as `huggingface_hub.InferenceClient` calls it, with the JSON of transformers' pipelines."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field, TypeAdapter, ValidationError

from .errors import ApiError, bad_field, invalid
from .events import streamed
from .fields import Body, Count, Seed, Stops, Text, Texts, many_numbers, only
from .openai_text import ChatRequest, create_chat_completion
from .triton import Answer, Connected, Task, Triton

router = APIRouter(tags=["Hugging Face"])

Parameters = TypeVar("Parameters", bound=Body)
ALL_CLASSES = 2**31 - 1
IMAGE_CLASSES = 5  # the pipeline's default
TEXTS = TypeAdapter[list[str]](Texts)
BODY = {
    "content": {
        "application/json": {"schema": {"type": "object"}, "example": {"inputs": "a sentence", "parameters": {}}},
        "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
    }
}


@dataclass
class _Call:
    triton: Triton
    task: Task
    inputs: Any
    given: dict[str, Any]  # the parameters

    def parameters(self, kind: type[Parameters]) -> Parameters:
        return kind.model_validate(self.given)

    def rows(self) -> list[str] | list[bytes]:
        if isinstance(self.inputs, bytes):
            return [self.inputs]
        try:
            texts = TEXTS.validate_python(self.inputs)
        except ValidationError:
            raise bad_field("inputs", "send a string, or a list of up to 2048") from None
        if self.task.medium in ("image", "audio"):
            return [text if text.startswith("data:") else f"data:;base64,{text}" for text in texts]
        return texts

    async def answers(self, **options: Any) -> list[Answer]:
        return await self.triton.answers(self.task, self.rows(), **options)

    def shaped(self, results: list[Any]) -> Any:
        """A list of inputs gets a list of results."""
        return results if isinstance(self.inputs, list) else results[0]


@router.post("/models/{name}", openapi_extra={"requestBody": BODY})
async def run_pipeline(name: str, triton: Connected, request: Request) -> Response:
    """Takes `{"inputs": ..., "parameters": {...}}`, or a file's bytes. In JSON, a file is base64."""
    task = await triton.task(name)
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith("multipart/"):
        raise ApiError(400, "this route takes no form; send JSON, or a file's bytes alone, as with curl --data-binary")
    if "json" in content_type:
        call = _from_json(triton, task, await _content(request))
    elif task.medium in ("image", "audio"):
        call = _Call(triton, task, await _content(request), {})
    else:
        raise ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    result = await PIPELINES[task.kind](call)
    return result if isinstance(result, Response) else many_numbers(result)


@router.post("/models/{name}/v1/chat/completions", include_in_schema=False)
async def chat(name: str, body: dict[str, Any], triton: Connected, request: Request) -> Response:
    return await create_chat_completion(ChatRequest.model_validate(body | {"model": name}), triton, request)


async def _content(request: Request) -> bytes:
    """`request.body()` would keep a copy until the request has ended."""
    return b"".join([chunk async for chunk in request.stream()])


def _from_json(triton: Triton, task: Task, content: bytes) -> _Call:
    try:
        fields = TypeAdapter(dict[str, Any]).validate_json(content)
    except ValidationError as error:
        raise invalid(error) from None
    fields.pop("options", None)  # wait_for_model and use_cache steer the Hub's own service, not the answer
    inputs, nested = fields.pop("inputs", None), fields.pop("parameters", None) or {}
    if not isinstance(nested, dict):
        raise bad_field("parameters", "send an object")
    return _Call(triton, task, inputs, fields | nested)  # the client puts some parameters beside the inputs


class EmbedParameters(Body):
    prompt_name: Text | None = None
    dimensions: Count | None = None
    normalize: bool = False
    truncate: Annotated[bool, only(True)] = True
    encoding_format: Annotated[str, only("float")] = "float"


class Similarity(Body):
    source_sentence: Text
    sentences: Texts


async def _embed(call: _Call) -> Any:
    parameters = call.parameters(EmbedParameters)
    asks_similarity = isinstance(call.inputs, dict)
    if asks_similarity:
        texts = Similarity.model_validate(call.inputs)
    rows = [texts.source_sentence, *texts.sentences] if asks_similarity else call.rows()
    options = parameters.model_dump(include={"prompt_name", "dimensions"})
    answers = await call.triton.answers(call.task, rows, **options)
    vectors = np.stack([answer["embedding"] for answer in answers])
    if parameters.normalize or asks_similarity:
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return (vectors[1:] @ vectors[0]).tolist() if asks_similarity else call.shaped(vectors.tolist())


async def _rerank(call: _Call) -> Any:
    call.parameters(Body)
    if not isinstance(call.inputs, dict):
        raise bad_field("inputs", 'send {"source_sentence": QUERY, "sentences": [TEXT, ...]}')
    texts = Similarity.model_validate(call.inputs)
    answers = await call.triton.answers(call.task, texts.sentences, main="text", query=texts.source_sentence)
    return [answer["score"].item() for answer in answers]


class ClassifyParameters(Body):
    top_k: Count | None = None


async def _classify(call: _Call) -> Any:
    default = IMAGE_CLASSES if call.task.medium == "image" else ALL_CLASSES
    rankings = []
    for answer in await call.answers(classes=call.parameters(ClassifyParameters).top_k or default):
        entries = (entry.split(":", 2) for entry in answer["scores"])
        rankings.append([{"label": entry[-1], "score": float(entry[0])} for entry in entries])
    return rankings if call.task.medium == "text" else call.shaped(rankings)  # as the client expects


class TagParameters(Body):
    aggregation_strategy: Annotated[str, only("simple")] = "simple"
    ignore_labels: Annotated[list[str], only(["O"])] = ["O"]


async def _tag(call: _Call) -> Any:
    call.parameters(TagParameters)
    return call.shaped([json.loads(answer["entities"].item()) for answer in await call.answers()])


class DetectParameters(Body):
    threshold: float | None = Field(None, ge=0, le=1)


async def _detect(call: _Call) -> Any:
    answers = await call.answers(threshold=call.parameters(DetectParameters).threshold)
    return call.shaped([json.loads(answer["detections"].item()) for answer in answers])


class WhisperParameters(Body):
    language: Text | None = None
    task: Text | None = None


class TranscribeParameters(Body):
    return_timestamps: bool = False
    generation: WhisperParameters = Field(
        WhisperParameters(), validation_alias=AliasChoices("generate_kwargs", "generation_parameters")
    )


async def _transcribe(call: _Call) -> Any:
    parameters = call.parameters(TranscribeParameters)
    results = []
    for answer in await call.answers(timestamps=parameters.return_timestamps or None, **dict(parameters.generation)):
        chunks = {"chunks": json.loads(answer["segments"].item())} if "segments" in answer else {}
        results.append({"text": answer["text"].item(), **chunks})
    return call.shaped(results)


class GenerateParameters(Body):
    max_new_tokens: Count | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: Count | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-100, le=100)
    seed: Seed | None = None
    stop: Stops = []
    return_full_text: bool = False
    stream: bool = False
    details: Annotated[bool, only(False)] = False
    decoder_input_details: Annotated[bool, only(False)] = False
    watermark: Annotated[bool, only(False)] = False

    def options(self) -> dict[str, Any]:
        """Returns the task's inputs. There, the temperature turns sampling on and off."""
        options = self.model_dump(include={"temperature", "top_k", "top_p", "repetition_penalty", "frequency_penalty"})
        if self.do_sample is not None:
            options["temperature"] = (self.temperature or 1) if self.do_sample else 0
        own = {"max_tokens": self.max_new_tokens, "seed": self.seed, "stop_words": self.stop}
        return options | own | {"exclude_input_in_output": not self.return_full_text}


async def _generate(call: _Call) -> Any:
    parameters = call.parameters(GenerateParameters)
    if not parameters.stream:
        answers = await call.answers(**parameters.options())
        return call.shaped([[{"generated_text": answer["text_output"].item()}] for answer in answers])
    prompt, *others = call.rows()
    if others:
        raise bad_field("inputs", "a stream takes one prompt")
    pieces = call.triton.pieces(call.task, "text_input", str(prompt), **parameters.options())
    return await streamed(pieces, lambda piece: [{"token": {"text": piece["text_output"].item()}}], "/models/")


PIPELINES: dict[str, Callable[[_Call], Awaitable[Any]]] = {
    "embed": _embed,
    "rerank": _rerank,
    "classify": _classify,
    "tag": _tag,
    "detect": _detect,
    "transcribe": _transcribe,
    "generate": _generate,
}
