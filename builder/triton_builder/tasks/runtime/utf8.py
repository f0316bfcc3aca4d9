"""Reads a request's texts, and tidies decoded ones."""

from .interfaces import BadRequest

MOST_TEXT_BYTES = 2**20
# What transformers' clean_up_tokenization_spaces takes the spaces out of.
CLEANED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def as_text(name: str, content: bytes) -> str:
    if len(content) > MOST_TEXT_BYTES:
        raise BadRequest(f"{name} has {len(content)} bytes, and the limit is {MOST_TEXT_BYTES}")
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        raise BadRequest(f"{name} is not UTF-8: {error.reason} at byte {error.start}") from None


def cleaned_up(text: str) -> str:
    for spaced in CLEANED:
        text = text.replace(spaced, spaced.strip())
    return text
