"""OpenAI's /v1/audio/transcriptions and /v1/audio/translations, over `transcribe`."""

import dataclasses
import json
import math
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Response, UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import BeforeValidator, Field

from .errors import bad_field
from .fields import Body, Text, only
from .subtitles import Segment, as_srt, as_vtt
from .triton import Answer, Connected, Triton

router = APIRouter(tags=["OpenAI"])

TIMED_FORMATS = ("verbose_json", "srt", "vtt")


def _require_upload(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("it is text, not a file; with curl, write -F file=@PATH")
    return value


class AudioRequest(Body):
    file: Annotated[UploadFile, BeforeValidator(_require_upload)]
    model: str
    language: Text | None = None
    prompt: Text | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    granularities: Annotated[list[str], only(["segment"])] = Field(["segment"], alias="timestamp_granularities[]")
    temperature: Annotated[float, only(0)] = Field(0, description="0 follows the model's generation config.")
    stream: Annotated[bool, only(False)] = False


AudioForm = Annotated[AudioRequest, Form(media_type="multipart/form-data")]


@router.post("/v1/audio/transcriptions")
async def create_transcription(body: AudioForm, triton: Connected) -> Response:
    return await _respond(body, triton, translates=False)


@router.post("/v1/audio/translations")
async def create_translation(body: AudioForm, triton: Connected) -> Response:
    return await _respond(body, triton, translates=True)


async def _respond(body: AudioRequest, triton: Triton, *, translates: bool) -> Response:
    task = await triton.task(body.model, "transcribe")
    is_timed = body.response_format in TIMED_FORMATS
    if is_timed and "timestamps" not in task.inputs:
        raise bad_field("response_format", f"the task {task.name!r} gives no timestamps; ask for json or text")
    if translates and "task" not in task.inputs:
        raise bad_field("model", f"the task {task.name!r} does not translate")
    (answer,) = await triton.answers(
        task,
        [await body.file.read()],
        language=body.language or None,
        prompt=body.prompt or None,
        task="translate" if translates else None,
        timestamps=True if is_timed else None,
    )
    if body.response_format == "text":
        return PlainTextResponse(answer["text"].item() + "\n")
    if body.response_format == "srt":
        return PlainTextResponse(as_srt(_segments(answer)))
    if body.response_format == "vtt":
        return PlainTextResponse(as_vtt(_segments(answer)))
    return JSONResponse(_as_json(answer) | (_details(answer, translates=translates) if is_timed else {}))


def _as_json(answer: Answer) -> dict[str, Any]:
    fields = {"text": answer["text"].item()}
    if "duration" in answer:
        fields["usage"] = {"type": "duration", "seconds": math.ceil(answer["duration"].item())}
    return fields


def _details(answer: Answer, *, translates: bool) -> dict[str, Any]:
    return {
        "task": "translate" if translates else "transcribe",
        "language": answer["language"].item(),
        "duration": _duration(answer),
        "segments": [{"id": index, **dataclasses.asdict(one)} for index, one in enumerate(_segments(answer))],
    }


def _segments(answer: Answer) -> list[Segment]:
    """A phrase that the audio breaks off has no end of its own."""
    segments = []
    for chunk in json.loads(answer["segments"].item()):
        start, end = chunk["timestamp"]
        start = start or 0.0
        segments.append(Segment(start, max(_duration(answer), start) if end is None else end, chunk["text"]))
    return segments


def _duration(answer: Answer) -> float:
    return float(round(answer["duration"].item(), 3))
