"""Compares the task `generate` with transformers' own greedy decoding."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from triton_builder.core.cases import OPEN_END, Arrays, Case, as_bytes
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import CheckError, at
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.tasks.local_decoding import LocalTask
from triton_builder.tasks.original import Original
from triton_builder.tasks.outcome import Compared, merged_case, require_same_texts

NEW_TOKENS, LONG = 40, "a long prompt"
PROMPTS = (
    "The quickest way to the harbour is",
    "translate English to German: The bridge over the river was built of stone.",
    "A",
    "  Grüße aus Köln, 東京, Київ and 🌍!\n\tTwo  spaces , and",
)
STORY = "The keeper climbed the tower at dusk, lit the lamp, and counted {} ships before the fog came in."


def compare_texts(original: Original, local: LocalTask) -> Iterator[Compared]:
    settings, own = local.task.settings, original.task.examples
    fewest, most = settings["prompt_tokens"]
    tokenizer, story = original.tokenizer, " ".join(STORY.format(count) for count in range(most // 8 + 1))
    long = tokenizer.decode(
        tokenizer(story, add_special_tokens=False).input_ids[: max(most - NEW_TOKENS // 2, most // 2)]
    )
    prompts = {f"the prompt {text!r:.50}": text for text in PROMPTS} | {LONG: long}
    plain = []
    for why, text in prompts.items():
        if fewest <= len(tokens := tokenizer(text).input_ids) <= most:
            with at(why):
                plain.append(_compared(original, local, why, text, tokens, {}))
    yield from (dataclasses.replace(one, is_usual=one.case.why != LONG) for one in plain)
    for number, text in enumerate(own, 1):
        with at(why := f"example {number}"):
            compared = _compared(original, local, why, text, tokenizer(text).input_ids, {})
        yield dataclasses.replace(compared, is_private=True)
    if template := settings["text"]["chat_template"]:
        message = [{"role": "user", "content": PROMPTS[0]}]
        tokens = tokenizer.apply_chat_template(message, add_generation_prompt=True, return_dict=True)["input_ids"]
        if len(tokens) <= most:
            with at("a chat"):
                chat = _compared(original, local, "a chat", PROMPTS[0], tokens, {"chat": np.array([[True]])})
            yield dataclasses.replace(chat, is_private="strftime_now" in template)  # a server's date will be another
    if certain := [one.case for one in plain if not one.proves_nothing]:
        yield _streamed(local, certain[0])
        yield merged_case(local, list(itertools.islice(itertools.cycle(certain), len(PROMPTS))))


def _compared(original: Original, local: LocalTask, why: str, text: str, tokens: list[int], more: Arrays) -> Compared:
    """Compares the text up to the first choice that is a tie, since all after it may rightly differ."""

    def request(count: int) -> Arrays:
        options = {"max_tokens": np.array([[count]], np.int32), "temperature": np.zeros([1, 1], np.float32)}
        return {"text_input": as_bytes([[text]]), **options, **more}

    outputs = local.answer(inputs := request(NEW_TOKENS))
    count = next((index for index, choice in enumerate(local.choices) if choice.is_tie), len(local.choices))
    if count == 0:
        return Compared(Case({BATCH: 1}, inputs, {"text_output": as_bytes([[OPEN_END]])}, why))
    if count < len(local.choices):
        outputs = local.answer(inputs := request(count))
    room = local.task.settings["decoding"]["context"] - (1 if original.model.config.is_encoder_decoder else len(tokens))
    expected = _greedy_text(original, tokens, min(inputs["max_tokens"].item(), room))
    stops = local.task.settings["generation"]["stop_strings"]
    end = min((expected.index(stop) for stop in stops if stop in expected), default=None)
    require_same_texts(outputs, {"text_output": as_bytes([[expected[:end]]])})
    return Compared(Case({BATCH: 1}, inputs, outputs, why))


def _greedy_text(original: Original, tokens: list[int], count: int) -> str:
    ids = original.tensor([tokens])
    with reported_as(CheckError, "transformers' generate fails"):
        options = {"attention_mask": ids.new_ones(ids.shape), "max_new_tokens": count, "stop_strings": None}
        (row,) = original.greedy(ids, **options)
    new = row[1 if original.model.config.is_encoder_decoder else len(tokens) :]
    return str(original.tokenizer.decode(new, skip_special_tokens=True))


def _streamed(local: LocalTask, whole: Case) -> Compared:
    outputs = local.answer(inputs := whole.inputs | {"stream": np.array([[True]])})
    with at("as a stream"):
        text = as_bytes([[b"".join(outputs["text_output"].flat)]])
        require_same_texts({"text_output": text}, {"text_output": whole.outputs["text_output"]})
    return Compared(Case(whole.sizes, inputs, outputs, "a stream"))
