"""The task `generate` in the server: a prompt or a chat in, the new text out, whole or in pieces."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import chat
from .decoding import Decoding
from .engine import DecodeLoop, Prompt
from .folder import load_settings
from .generation import RANGES, Generation, allowed_range
from .growing_text import UNFINISHED, GrowingText
from .interfaces import BadRequest, OutsideDims, Row
from .long_texts import shortened
from .request import Request
from .rows import as_text, text_in
from .search import Search

MAX_STOPS, MAX_STOP_LENGTH = 64, 256
REQUEST_RANGES = RANGES | {"max_tokens": (1, math.inf), "min_tokens": (0, math.inf), "min_length": (0, math.inf)}
PASSED_ON = ("seed", "temperature", "top_k", "repetition_penalty", "frequency_penalty", "presence_penalty")
# What transformers' clean_up_tokenization_spaces takes the spaces out of.
CLEANED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True)
class GenerateSettings:
    min_tokens: int  # of a prompt
    max_tokens: int
    truncate: bool


class Generate(Decoding):
    def load(self, folder: Path) -> None:
        self.settings = load_settings(folder, GenerateSettings)

    def loop_for(self, row: Row, request: Request) -> DecodeLoop:
        if row.get("stream") and len(request.rows) > 1:
            raise BadRequest(f"a stream takes one prompt, and this request has {len(request.rows)}")
        generation = _with_overrides(self.generation, row)
        tokens = self._prompt_tokens(row)
        prompt = self._prompt(tokens, generation.num_beams)
        max_new = generation.new_tokens_after(len(prompt.tokens), self.decoder.context)
        if max_new < 1:
            raise BadRequest(
                f"the prompt has {len(prompt.tokens)} tokens, and this model's max_length is {generation.max_length}; "
                "set max_tokens"
            )
        is_echoed = not row.get("exclude_input_in_output", True)
        stops = [*generation.stop_strings, *_stop_words(row)]
        output = _Output(self, tokens, echoed=is_echoed, stops=stops, has_beams=generation.num_beams > 1)
        search = Search(generation, prompt.tokens, max_new, request.usage, self.watch, is_stopped=output.is_stopped)
        if row.get("stream"):
            search.on_token = lambda new: output.send_settled(new, request.send_piece)
        request.usage.input_tokens += len(tokens)
        text = yield from search.run((yield prompt))
        is_forced = bool(search.generation.forced_eos_token_id) and len(text.tokens) == search.max_new
        reason = "stop" if search.has_ended(text.tokens) and not is_forced else "length"
        return output.rest(text.tokens) | {"finish_reason": reason}

    def _prompt_tokens(self, row: Row) -> list[int]:
        if ("text_input" in row) == ("messages" in row):
            raise BadRequest("send either text_input or messages")
        least, greatest = self.settings.min_tokens, self.settings.max_tokens
        is_chat = chat.is_chat(row)
        whole = chat.rendered(row, self.tokenizer) if is_chat else text_in(row, "text_input")
        (text,) = shortened([whole], self.tokenizer, greatest)
        cut: dict[str, Any] = {"truncation": True, "max_length": greatest} if self.settings.truncate else {}
        tokens: list[int] = self.tokenizer(text, add_special_tokens=not is_chat, verbose=False, **cut).input_ids
        if not self.decoder.encoder:
            if tokens[:2] == [self.tokenizer.bos_token_id] * 2:  # a chat that the client has rendered brings its own
                tokens = tokens[1:]
            tokens = tokens or self.generation.bos_token_id
        if not least <= len(tokens) <= greatest:
            count = len(tokens) if text == whole else f"at least {len(tokens)}"
            raise OutsideDims(f"the prompt has {count} tokens, and this model takes {least} to {greatest}")
        return tokens

    def _prompt(self, tokens: list[int], beams: int) -> Prompt:
        if not self.decoder.encoder:
            return Prompt(tokens, beams=beams)
        ids = np.array([tokens], np.int64)
        return Prompt(self.start_tokens, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, beams)


class _Output:
    """The text of one row, and how much of it has been sent."""

    def __init__(
        self, task: Generate, prompt: list[int], *, echoed: bool, stops: Sequence[str], has_beams: bool
    ) -> None:
        self._task = task
        self._decode_so_far = task.decode if has_beams else GrowingText(task.decode).of
        self._input_tokens = len(prompt)
        self._stops = stops
        self._echo = task.decode(prompt) if echoed else ""
        # A token's leading space shows only after other tokens, so a continuation is decoded with its prompt.
        self._continued = prompt if echoed and not task.decoder.encoder else []
        self._sent_characters = 0
        self._sent_tokens = 0

    def is_stopped(self, new: list[int]) -> bool:
        if not self._stops:
            return False
        last_token = self._task.tokenizer.decode(new[-1:])  # a special one is not in the text
        return (
            any(stop in last_token for stop in self._stops)
            or self._stop_in(self._text(new, self._decode_so_far)) is not None
        )

    def send_settled(self, new: list[int], send: Callable[[Row], None]) -> None:
        """Sends what no further token can change or turn into a stop string."""
        text = self._text(new, self._decode_so_far).rstrip(UNFINISHED)
        open_ends = [*self._stops, *(CLEANED if self._task.tokenizer.clean_up_tokenization_spaces else ())]
        held = [size for end in open_ends for size in range(1, len(end)) if text.endswith(end[:size])]
        settled = text[: len(text) - max(held, default=0)]
        if len(settled) > self._sent_characters:
            send(self._piece(settled, new))

    def rest(self, new: list[int]) -> Row:
        text = self._text(new, self._task.decode)
        return self._piece(text[: self._stop_in(text)], new)

    def _text(self, new: list[int], decode: Callable[[list[int]], str]) -> str:
        if self._continued:
            return decode([*self._continued, *new])
        return self._echo + decode(new)

    def _stop_in(self, text: str) -> int | None:
        """Returns where the first stop string after the prompt begins."""
        start = len(os.path.commonprefix([self._echo, text]))  # noqa: RUF071 - by characters, as meant
        places = [text.find(stop, start) for stop in self._stops]
        return min((place for place in places if place >= 0), default=None)

    def _piece(self, text: str, new: list[int]) -> Row:
        piece = {
            "text_output": text[self._sent_characters :],
            "num_input_tokens": self._input_tokens,
            "num_output_tokens": len(new) - self._sent_tokens,
        }
        self._sent_characters, self._sent_tokens = len(text), len(new)
        return piece


def _stop_words(row: Row) -> list[str]:
    stops = [as_text("a stop word", word) for word in row.get("stop_words", []) if word]
    if len(stops) > MAX_STOPS or max(map(len, stops), default=0) > MAX_STOP_LENGTH:
        raise BadRequest(f"stop_words may be {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters at most")
    return stops


def _with_overrides(generation: Generation, row: Row) -> Generation:
    """Applies a request's changes. As in TensorRT-LLM, a top_p of 0 means none."""
    for name, (least, greatest) in REQUEST_RANGES.items():
        # A request's numbers are float32, in which 0.01 is a little less than it is here.
        if name in row and not np.float32(least) <= row[name] <= greatest:
            raise BadRequest(f"{name} must be {allowed_range(least, greatest)}, not {row[name]:g}")
    changes = {name: row[name] for name in PASSED_ON if name in row}
    if row.get("top_p"):
        changes["top_p"] = row["top_p"]
    if "max_tokens" in row:
        changes["max_new_tokens"] = row["max_tokens"]
    if "min_tokens" in row or "min_length" in row:
        changes["min_new_tokens"] = row.get("min_tokens", row.get("min_length"))
    if row.get("temperature") == 0 or row.get("top_k") == 1:
        changes["do_sample"] = False
    elif any(row.get(name) for name in ("temperature", "top_k", "top_p")):
        changes |= {"do_sample": True, "num_beams": 1}
    return dataclasses.replace(generation, **changes)
