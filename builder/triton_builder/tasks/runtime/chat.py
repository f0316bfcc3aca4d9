"""Reads a request's chat, and renders it with the model's own template."""

import json
from typing import Any

import jinja2

from .interfaces import BadRequest, Row
from .rows import text_in

FORM = 'a JSON list such as [{"role": "user", "content": "Hello"}]'


def is_chat(row: Row) -> bool:
    return bool("messages" in row or row.get("chat") or row.get("system_prompt"))


def rendered(row: Row, tokenizer: Any) -> str:
    """Returns the chat as a prompt. transformers runs the template in Jinja's sandbox."""
    if not tokenizer.chat_template:
        raise BadRequest(
            "this model has no chat template, so it takes only a plain prompt: "
            "at the API's /v1/completions, or as text_input without chat and system_prompt"
        )
    messages = _messages(row) if "messages" in row else [{"role": "user", "content": text_in(row, "text_input")}]
    if system := text_in(row, "system_prompt"):
        messages.insert(0, {"role": "system", "content": system})
    try:
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    except jinja2.TemplateError as error:
        raise BadRequest(f"the chat template refuses it: {error}") from None


def _messages(row: Row) -> list[dict[str, Any]]:
    try:
        messages = json.loads(text_in(row, "messages"))
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"messages must be {FORM}: {error}") from None
    if not isinstance(messages, list) or not messages:
        raise BadRequest(f"messages must be {FORM}")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise BadRequest(f"message {number} needs a role and a content, both as text")
    return messages
