"""OpenAI's /v1/completions and /v1/chat/completions, over `generate`."""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field

from .errors import bad_field
from .events import streamed
from .fields import Body, Count, Seed, Stops, Text, Texts, only
from .triton import Answer, Connected

router = APIRouter(tags=["OpenAI"])

Json = dict[str, Any]


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Annotated[bool, only(False)] = False


class _TextRequest(Body):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=100, description="Default: the model's generation config.")
    top_p: float | None = Field(None, ge=0, le=1)
    stop: Stops = []
    seed: Seed | None = None
    frequency_penalty: float | None = Field(None, ge=-100, le=100)
    presence_penalty: float | None = Field(None, ge=-100, le=100)
    # The task's own, as vLLM and others take them too.
    top_k: Count | None = None
    min_tokens: int | None = Field(None, ge=0, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    # Clients send these unasked.
    n: Annotated[int, only(1)] = 1
    logit_bias: Annotated[Json, only({})] = {}
    user: str | None = Field(None, description="Not used.")

    def options(self) -> Json:
        """Returns the task's inputs, other than the prompt."""
        passed_on = {"max_tokens", "min_tokens", "temperature", "top_p", "top_k", "seed"}
        penalties = {"frequency_penalty", "presence_penalty", "repetition_penalty"}
        options = self.model_dump(include=passed_on | penalties)
        if self.top_p == 0:  # to the task that means none, and to OpenAI the best token alone
            options["top_k"] = 1
        if self.top_p == 1 and self.temperature is None:  # many clients' default, which must not turn sampling on
            del options["top_p"]
        return options | {"stop_words": self.stop, "return_num_input_tokens": True, "return_num_output_tokens": True}


class CompletionRequest(_TextRequest):
    prompt: Texts
    max_tokens: Count = 16
    echo: bool = False
    best_of: Annotated[int, only(1)] = 1


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextPart(Body):
    type: Literal["text"]
    text: Text


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])]
    name: Text | None = None
    # An application may send an earlier answer back as its client has stored it.
    tool_calls: Annotated[list[Any], only([])] = []
    annotations: Annotated[list[Any], only([])] = []

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(part.text for part in self.content), **named}


class ChatRequest(_TextRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: Annotated[bool, only(False)] = False
    response_format: Annotated[Json, only({"type": "text"})] = {"type": "text"}
    modalities: Annotated[list[str], only(["text"])] = ["text"]
    tools: Annotated[list[Any], only([])] = []
    tool_choice: Annotated[Any, only("none", "auto")] = "none"
    store: Annotated[bool, only(False)] = False
    metadata: Json | None = Field(None, description="Not used.")
    safety_identifier: str | None = Field(None, description="Not used.")
    prompt_cache_key: str | None = Field(None, description="Not used.")


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, triton: Connected, request: Request) -> Response:
    task = await triton.task(body.model, "generate")
    options = body.options() | {"exclude_input_in_output": not body.echo}
    head = _head("cmpl", "text_completion", task.name)
    if not body.stream:
        return _whole(head, await triton.answers(task, body.prompt, main="text_input", **options), _as_completion)
    if len(body.prompt) > 1:
        raise bad_field("prompt", "a stream takes one prompt")
    pieces = triton.pieces(task, "text_input", body.prompt[0], **options)
    return await streamed(pieces, _Chunks(head, body, _as_completion).of, request.url.path)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, triton: Connected, request: Request) -> Response:
    task = await triton.task(body.model, "generate")
    messages = json.dumps([message.for_template() for message in body.messages], ensure_ascii=False)
    options: Json = body.options() | {"max_tokens": body.max_completion_tokens or body.max_tokens}
    if not body.stream:
        answers = await triton.answers(task, [messages], main="messages", **options)
        return _whole(_head("chatcmpl", "chat.completion", task.name), answers, _as_message)
    chunks = _Chunks(_head("chatcmpl", "chat.completion.chunk", task.name), body, _as_delta)
    return await streamed(triton.pieces(task, "messages", messages, **options), chunks.of, request.url.path)


# Each returns the field of a choice that holds its text. `is_first` is false for a stream's later pieces.
Wording = Callable[[str, bool], Json]


def _as_completion(text: str, is_first: bool) -> Json:
    return {"text": text}


def _as_message(text: str, is_first: bool) -> Json:
    return {"message": {"role": "assistant", "content": text}}


def _as_delta(text: str, is_first: bool) -> Json:
    return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


def _head(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _whole(head: Json, answers: Sequence[Answer], wording: Wording) -> JSONResponse:
    choices = [_choice(index, answer, wording, is_first=True) for index, answer in enumerate(answers)]
    prompt_tokens = sum(answer["num_input_tokens"].item() for answer in answers)
    new_tokens = sum(answer["num_output_tokens"].item() for answer in answers)
    return JSONResponse(head | {"choices": choices, "usage": _usage(prompt_tokens, new_tokens)})


class _Chunks:
    def __init__(self, head: Json, body: _TextRequest, wording: Wording) -> None:
        self._head = head
        self._wording = wording
        self._wants_usage = body.stream_options.include_usage
        self._is_first = True
        self._new_tokens = 0

    def of(self, piece: Answer) -> Iterator[Json]:
        yield self._head | {"choices": [_choice(0, piece, self._wording, is_first=self._is_first)]}
        self._is_first = False
        self._new_tokens += piece["num_output_tokens"].item()
        if "finish_reason" in piece and self._wants_usage:
            yield self._head | {"choices": [], "usage": _usage(piece["num_input_tokens"].item(), self._new_tokens)}


def _choice(index: int, answer: Answer, wording: Wording, *, is_first: bool) -> Json:
    reason = answer["finish_reason"].item() if "finish_reason" in answer else None
    return {
        "index": index,
        **wording(answer["text_output"].item(), is_first),
        "logprobs": None,
        "finish_reason": reason,
    }


def _usage(prompt_tokens: int, new_tokens: int) -> Json:
    return {"prompt_tokens": prompt_tokens, "completion_tokens": new_tokens, "total_tokens": prompt_tokens + new_tokens}
