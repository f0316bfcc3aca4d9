"""Drops the part of a long text that its model would never see.

A tokenizer needs 300 bytes for each byte of text. To truncate a pair, it needs memory for the product of their lengths.
"""

import re
from typing import Any

BYTES_PER_TOKEN = 8  # more than most texts take
SPARE_TOKENS = 256  # between those that are kept and the cut, so that the cut changes none of them
REST_OF_WORD = re.compile(r"\S{0,100}")  # a tokenizer may split a word by its whole length


def shortened(texts: list[str], tokenizer: Any, tokens: int) -> list[str]:
    """Returns a shorter text or pair that tokenizes the same after truncation to `tokens`.

    A text that is cut still has more tokens than that.
    """
    if all(len(text.encode()) <= BYTES_PER_TOKEN * (tokens + SPARE_TOKENS) for text in texts):
        return texts
    if len(texts) == 1 and tokenizer.truncation_side == "left":
        return texts  # its offsets would change
    parts = [_kept_part(text, tokenizer, tokens) for text in texts]
    if len(texts) == 2 and min(len(_offsets(part, tokenizer)) for part in parts) > tokens:
        # The longer one gets the odd token, so it must stay the longer.
        shorter, longer = sorted((0, 1), key=lambda index: len(_offsets(texts[index], tokenizer)))
        parts[longer] = _kept_part(texts[longer], tokenizer, len(_offsets(parts[shorter], tokenizer)))
    return parts


def _kept_part(text: str, tokenizer: Any, tokens: int) -> str:
    keeps_start = tokenizer.truncation_side == "right"
    wanted = tokens + SPARE_TOKENS
    size = BYTES_PER_TOKEN * wanted
    while len(offsets := _offsets(text[:size] if keeps_start else text[-size:], tokenizer)) <= wanted:
        if size >= len(text):
            return text
        size *= 2
    if not keeps_start:
        return text[-size:][offsets[-wanted][0] :]
    end = offsets[wanted][1]
    return text[:end] + str(REST_OF_WORD.findall(text[end : end + 100])[0])


def _offsets(text: str, tokenizer: Any) -> list[tuple[int, int]]:
    return list(tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False).offset_mapping)
