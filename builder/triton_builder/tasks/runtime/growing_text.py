"""Decodes a text after each new token, in a time that does not grow with its length."""

from collections.abc import Callable

WINDOW, CONTEXT = 32, 8  # in tokens
UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # a character whose other bytes are missing


class GrowingText:
    """Only the last tokens are decoded again. How one is spelt depends on its neighbours, so the window is wide."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._settled = ""
        self._start = 0  # the window's first token
        self._skipped = 0  # the characters of the window that `_settled` has already

    def of(self, tokens: list[int]) -> str:
        """`tokens` must continue those of the last call."""
        text = self._settled + self._decode(tokens[self._start :])[self._skipped :]
        if len(tokens) - self._start > 2 * WINDOW:
            self._move_window(tokens, text)
        return text

    def _move_window(self, tokens: list[int], text: str) -> None:
        """It stays where it is unless the later window spells the same end."""
        start = len(tokens) - WINDOW
        context = self._decode(tokens[start : start + CONTEXT])
        end = self._decode(tokens[start:])[len(context) :]
        if context and end and UNFINISHED not in context + end and text.endswith(end):
            self._settled, self._start, self._skipped = text.removesuffix(end), start, len(context)
