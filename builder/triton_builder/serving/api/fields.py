"""What the routes' bodies share."""

import json
from typing import Annotated, Any

import pydantic_core
from fastapi import Response
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_ITEMS = 2048  # OpenAI's limit for embeddings


class Body(BaseModel):
    """An unknown field is an error, since ignoring it would answer another question than the one asked."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Some clients send null for every field that they know."""
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


def only(*allowed: object) -> Any:
    """Marks a field whose other values would ask for something that a task cannot do."""

    def check(value: object) -> object:
        if value not in allowed:
            raise ValueError(f"only {' or '.join(map(json.dumps, allowed))} is supported")
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_texts(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(one, int | list) for one in value):
        raise ValueError(
            "send text, since this model has tokens of its own. "
            "LangChain's embeddings need check_embedding_ctx_length=False"
        )
    return _as_list(value)


def _encodable(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"it holds half a surrogate pair at character {error.start}") from None
    return text


Text = Annotated[str, AfterValidator(_encodable)]
Texts = Annotated[
    list[Text],
    Field(min_length=1, max_length=MAX_ITEMS),
    BeforeValidator(_as_texts, json_schema_input_type=str | list[str]),
]
Stops = Annotated[list[Text], BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Seed = Annotated[int, AfterValidator(lambda seed: seed % 2**64)]  # clients send negative ones too


def many_numbers(content: Any) -> Response:
    """Python's own JSON would take seconds for a large answer, in which no other request moves."""
    return Response(pydantic_core.to_json(content), media_type="application/json")
