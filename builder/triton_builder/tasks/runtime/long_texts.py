"""Drops the part of a long text that its model would never see. A tokenizer needs 300 bytes for each byte of text."""

import re
from typing import Any

CHARACTERS_PER_TOKEN = 8  # a first guess
SPARE_TOKENS = 256  # between those that are kept and the cut, so that the cut changes none of them
REST_OF_WORD = re.compile(r"\S{0,1000}")  # a tokenizer may split a word by its whole length


def start_of(text: str, tokenizer: Any, tokens: int) -> str:
    """Returns the text, or a start of it that has more than so many tokens. The first so many are the same."""
    size = CHARACTERS_PER_TOKEN * (tokens + SPARE_TOKENS)
    while size < len(text) and tokenizer.truncation_side == "right":
        start: str = text[:size] + REST_OF_WORD.findall(text, size, size + 1000)[0]
        if _count(start, tokenizer) > tokens + SPARE_TOKENS:
            return start
        size *= 2
    return text


def starts_of(texts: list[str], tokenizer: Any, tokens: int) -> list[str]:
    """The same for a text or a pair. The longer of a pair stays the longer, since that decides how both are cut."""
    starts = [start_of(text, tokenizer, tokens) for text in texts]
    if len(texts) == 1 or starts == texts:
        return starts
    if min(_count(start, tokenizer) for start in starts) > tokens:
        shorter, longer = sorted((0, 1), key=lambda index: _count(texts[index], tokenizer))
        starts[longer] = start_of(texts[longer], tokenizer, _count(starts[shorter], tokenizer))
    return starts


def _count(text: str, tokenizer: Any) -> int:
    return len(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
