"""The task `generate`: a prompt in, the new text out, whole or in pieces."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .engine import Prompt, Script
from .interfaces import Arrays, BadRequest, Reply
from .sampling import Chooser
from .task import Answer, Task, as_tensors
from .utf8 import as_text

MOST_STOPS, MOST_STOP_LENGTH = 64, 256
BOUNDS = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "min_length": (0, math.inf),
    "temperature": (0, 100),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-100, 100),
    "presence_penalty": (-100, 100),
}
PASSED_ON = ("seed", "temperature", "top_k", "repetition_penalty", "frequency_penalty", "presence_penalty")
COUNTS = ("num_input_tokens", "num_output_tokens")


@dataclass(frozen=True)
class _Row:
    prompt: Prompt
    chooser: Chooser
    stops: list[str]
    input_tokens: int
    echo: str  # goes before the new text


class Generate(Task):
    def scripts(self, inputs: Arrays, reply: Reply) -> list[Script]:
        count = len(inputs["text_input"])
        rows = [self._row({name: array[index].tolist() for name, array in inputs.items()}) for index in range(count)]
        streams = np.any(inputs.get("stream", False))
        if streams and count > 1:
            raise BadRequest(f"a stream takes one text_input, and this request has {count}")
        wanted = ["text_output", *(name for name in COUNTS if np.any(inputs.get(f"return_{name}", False)))]
        answer = Answer(count, reply)

        def sender(index: int) -> Callable[..., None]:
            def send(*values: object, final: bool) -> None:
                outputs = {
                    name: value for name, value in zip(("text_output", *COUNTS), values, strict=True) if name in wanted
                }
                answer.put(index, outputs) if final else reply.send(as_tensors([outputs]), final=False)

            return send

        return [self._script(row, sender(index), streams=bool(streams)) for index, row in enumerate(rows)]

    def _script(self, row: _Row, send: Callable[..., None], *, streams: bool) -> Script:
        chooser, sent, counted = row.chooser, "", 0
        logits = yield row.prompt
        while True:
            token = chooser.choose(logits)
            if streams or row.stops or chooser.is_done:
                text = self._vocabulary.decode(chooser.new)
                end = min((text.index(stop) for stop in row.stops if stop in text), default=None)
                final = chooser.is_done or end is not None
                text = row.echo + (text[:end] if final else self._vocabulary.settled(text, row.stops))
                if final or (streams and len(text) > len(sent)):
                    send(text[len(sent) :], row.input_tokens, len(chooser.new) - counted, final=final)
                    sent, counted = text, len(chooser.new)
                if final:
                    return
            logits = yield token

    def _row(self, given: dict[str, list[Any]]) -> _Row:
        stops = [as_text("a stop word", word) for word in given.pop("stop_words", []) if word]
        if len(stops) > MOST_STOPS or max(map(len, stops), default=0) > MOST_STOP_LENGTH:
            raise BadRequest(f"stop_words may be {MOST_STOPS} strings of {MOST_STOP_LENGTH} characters at most")
        values = {name: value for name, (value,) in given.items()}
        for name, (low, high) in BOUNDS.items():
            if name in values and not low <= values[name] <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise BadRequest(f"{name} must be {allowed}, not {values[name]:g}")
        text, system = (as_text(name, values.get(name, b"")) for name in ("text_input", "system_prompt"))
        is_chat = values.get("chat") or system
        tokens = self._vocabulary.encode_chat(text, system) if is_chat else self._vocabulary.encode(text)
        prompt, generation = self._prompt(tokens), self.settings["generation"]
        room = self.settings["decoding"]["context"] - len(prompt.tokens)
        most_new = min(values.get("max_tokens") or generation["max_new_tokens"] or room, room)
        chooser = Chooser(generation | _overrides(values), prompt.tokens, most_new, self._watch)
        echo = "" if values.get("exclude_input_in_output", True) else text
        return _Row(prompt, chooser, [*generation["stop_strings"], *stops], len(tokens), echo)

    def _prompt(self, tokens: list[int]) -> Prompt:
        generation, (fewest, most) = self.settings["generation"], self.settings["prompt_tokens"]
        has_encoder = "encoder" in self.settings["decoding"]
        tokens = tokens or ([] if has_encoder else generation["bos_token_id"])
        if not fewest <= len(tokens) <= most:
            raise BadRequest(f"text_input has {len(tokens)} tokens, and this model takes {fewest} to {most}")
        if not has_encoder:
            return Prompt(tokens)
        ids = np.array([tokens], np.int64)
        start = generation["decoder_start_token_id"] or generation["bos_token_id"]
        return Prompt(start, {"input_ids": ids, "attention_mask": np.ones_like(ids)})


def _overrides(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a request's changes to the generation config. As in TensorRT-LLM, a top_p of 0 means none."""
    changes = {name: values[name] for name in PASSED_ON if name in values}
    changes |= {"top_p": values["top_p"]} if values.get("top_p") else {}
    if (fewest := values.get("min_tokens", values.get("min_length"))) is not None:
        changes["min_new_tokens"] = fewest
    if values.get("temperature") == 0 or values.get("top_k") == 1:
        return changes | {"do_sample": False}
    return changes | ({"do_sample": True} if any(map(values.get, ("temperature", "top_k", "top_p"))) else {})
