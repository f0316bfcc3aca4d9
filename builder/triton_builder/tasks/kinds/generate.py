"""`generate`. Its reference is transformers' `generate`, without sampling."""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from triton_builder.core.axes import size_of
from triton_builder.core.cases import OPEN_END, Arrays, Case, as_bytes
from triton_builder.core.contract import BATCH, Tensor, corners
from triton_builder.core.errors import CheckError, InputError, at
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.huggingface.draft import DraftedModel
from triton_builder.sources.huggingface.model import generates
from triton_builder.tasks.decoding import DecodingBuilder
from triton_builder.tasks.outcome import Compared, merged_case, up_to_tie
from triton_builder.tasks.runtime.folder import save_settings
from triton_builder.tasks.runtime.generate import Generate, GenerateSettings
from triton_builder.tasks.runtime.growing_text import UNFINISHED
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.tensors import columns, contract_of, one_row

NEW_TOKENS, CALIBRATION_TOKENS, MOST_BY_CONFIG = 40, 16, 200
PROMPTS = (
    "The quickest way to the harbour is",
    "translate English to German: The bridge over the river was built of stone.",
    "A",
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,",  # so certain that even 8 bits leave no tie
    "  Grüße aus Köln, 東京, Київ and 🌍!\n\tTwo  spaces , and",
)
STORY = "The keeper climbed the tower at dusk, lit the lamp, and counted {} ships before the fog came in."
HISTORY = (("user", "Hello"), ("assistant", "Hi"), ("user", "Who lit the lamp?"))
PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
SWITCHES = ("stream", "chat", "exclude_input_in_output", "return_num_input_tokens", "return_num_output_tokens")


def model_for(drafted: DraftedModel) -> str | None:
    takes_text = drafted.kind.main_input_name == "input_ids"
    return drafted.last if generates(drafted.kind) and takes_text and not drafted.is_chain else None


class GenerateBuilder(DecodingBuilder):
    runtime = Generate
    # The names and dtypes are those of TensorRT-LLM's models, which Triton's OpenAI front end and genai-perf send.
    contract = contract_of(
        [
            *columns("string", "text_input", "messages", optional=True),
            *columns("int32", "max_tokens", "min_tokens", "min_length", "top_k", optional=True),
            *columns("float32", "temperature", "top_p", *PENALTIES, optional=True),
            *columns("uint64", "seed", optional=True),
            *columns("bool", *SWITCHES, optional=True),
            *columns("string", "system_prompt", optional=True),
            Tensor(name="stop_words", dtype="string", shape=(BATCH, "stop_words"), optional=True),
        ],
        [
            *columns("string", "text_output"),
            *columns("int32", "num_input_tokens", "num_output_tokens"),
            *columns("string", "finish_reason", optional=True),
        ],
    )

    def write(self) -> None:
        self._settings = GenerateSettings(*self._prompt_lengths(), self.reference.task.truncate)
        save_settings(self.folder, self._settings)

    def example(self) -> dict[str, str | int]:
        if self.tokenizer.chat_template:
            return {"messages": _as_json([("user", "Name three harbours.")]), "max_tokens": NEW_TOKENS}
        return {"text_input": PROMPTS[0], "max_tokens": NEW_TOKENS}

    def evidence(self) -> dict[str, Any]:
        return super().evidence() | {"decoupled": True}

    def for_calibration(self, row: Row) -> Row:
        return row | {"max_tokens": CALIBRATION_TOKENS}

    def rows_to_check_on(self) -> dict[str, Row]:
        return {why: row | {"temperature": 0} for why, row in self._fitting(self._usual_samples())}

    def compare(self) -> list[Compared]:
        self._model = self.library_model()
        usual = [self._compared(why, row) for why, row in self._fitting(self._usual_samples())]
        if not usual:
            raise InputError("its dims leave no room for a prompt", "Raise the max of the decoder's 'past'.")
        compared = [dataclasses.replace(one, is_usual=True) for one in usual]
        has_date = "strftime_now" in str(self.tokenizer.chat_template)  # a server's will be another
        for why, row in self._fitting(self._unusual_samples()):
            is_chat = "chat" in row or "messages" in row
            compared.append(dataclasses.replace(self._compared(why, row), is_private=is_chat and has_date))
        for number, text in enumerate(self.reference.task.examples, 1):
            own = self._compared(f"example {number}", {"text_input": text, "max_tokens": NEW_TOKENS})
            compared.append(dataclasses.replace(own, is_private=True))
        if certain := [one.case for one in usual if not one.proves_nothing]:
            rows = list(itertools.islice(itertools.cycle(certain), len(PROMPTS)))
            compared += [
                self._streamed(min(certain, key=lambda case: Compared(case).has_tie)),
                merged_case(self.answer, rows, self.standard),
            ]
        return compared

    def _prompt_lengths(self) -> tuple[int, int]:
        """Returns the fewest and the most tokens of a prompt."""
        if not self.decoder.encoder:
            return 1, self.limits.context - 1
        project, name = self.reference.project, self.decoder.encoder[0]
        inputs, (smallest, _, largest) = project.spec.models[name].inputs, corners(project.dims(name))
        if inputs.keys() != {"input_ids", "attention_mask"} or not self.decoder.takes_mask:
            raise InputError(
                f"generate needs {name} to take input_ids and attention_mask, and the decoder that mask too",
                "For speech, the task is transcribe.",
            )
        length = project.spec.models[name].batch_first_shape("input_ids")[-1]
        return size_of(length, smallest), size_of(length, largest)

    def _usual_samples(self) -> dict[str, Row]:
        return {f"the prompt {text!r:.50}": {"text_input": text, "max_tokens": NEW_TOKENS} for text in PROMPTS}

    def _unusual_samples(self) -> dict[str, Row]:
        longest = self._settings.max_tokens if self.decoder.encoder else self.limits.longest_checked - 1
        story = " ".join(STORY.format(count) for count in range(longest // 8 + 1))
        ids = self.tokenizer(story, add_special_tokens=False, verbose=False).input_ids
        rows: dict[str, Row] = {
            "a long prompt": {"text_input": self.tokenizer.decode(ids[: max(longest - NEW_TOKENS // 2, longest // 2)])},
            "a special token as text": {"text_input": f"The {self.tokenizer.eos_token or '</s>'} harbour"},
        }
        if self.tokenizer.chat_template:
            rows["a chat"] = {"text_input": PROMPTS[0], "chat": True}
            rows["a chat with history"] = {"messages": _as_json(HISTORY)}
        rows = {why: row | {"max_tokens": NEW_TOKENS} for why, row in rows.items()}
        generation = self.generation
        is_limited = generation.max_length or generation.max_new_tokens
        if is_limited and 0 < generation.new_tokens_after(2, self.limits.context) <= MOST_BY_CONFIG:
            rows["the length that its config sets"] = {"text_input": PROMPTS[2]}
        return rows

    def _fitting(self, rows: dict[str, Row]) -> Iterator[tuple[str, Row]]:
        for why, row in rows.items():
            with at(why), reported_as(InputError, "its tokenizer fails"):
                count = self._tokenized(row)["input_ids"].shape[1]
            if self._settings.min_tokens <= count <= self._settings.max_tokens:
                yield why, row

    def _compared(self, why: str, row: Row) -> Compared:
        """Compares the text up to the first tie, since all after it may rightly differ.

        Both sides compute in fp32 here. A server has the models' own precision, and so may meet a tie earlier.
        """
        row = row | {"temperature": 0}
        with at(why):
            while True:
                request = one_row(row, self.contract.inputs)
                got = self.answer(request)
                if (count := self._tokens_before_tie(row, request, got)) is None:
                    break
                if count == 0:
                    return Compared(Case({BATCH: 1}, request, {"text_output": as_bytes([[OPEN_END]])}, why))
                row = row | {"max_tokens": count}
            text = self._library_answer(row)["text_output"]
            self.require_same(got, {"text_output": as_bytes([[text]])})
        # The request keeps its length, so that `bench` and `tune` give every precision the same work.
        expected = up_to_tie(text, self._text_before_served_tie())
        return Compared(Case({BATCH: 1}, request, {"text_output": as_bytes([[expected]])}, why))

    def _tokens_before_tie(self, row: Row, request: Arrays, got: Arrays) -> int | None:
        """Returns how many tokens to ask for instead, if a tie has decided the text."""
        if self.local.beams_tie(request, got):
            return int(row.get("max_tokens", NEW_TOKENS)) // 2
        return next((index for index, choice in enumerate(self.local.choices) if choice.is_tie_in_fp32), None)

    def _text_before_served_tie(self) -> str | None:
        """Returns None if the last request had no such tie."""
        certain = [choice.index for choice in itertools.takewhile(lambda one: not one.is_tie, self.local.choices)]
        if len(certain) == len(self.local.choices):
            return None
        return str(self.tokenizer.decode(certain, skip_special_tokens=True)).rstrip(UNFINISHED)

    def _library_answer(self, row: Row) -> Row:
        given = self._tokenized(row).to(self.reference.device)
        start = 1 if self.decoder.encoder else given["input_ids"].shape[1]
        room = self.limits.context - start
        options: dict[str, Any] = {"tokenizer": self.tokenizer} if self.generation.stop_strings else {}
        if "max_tokens" in row or self.generation.new_tokens_after(start, self.limits.context) == room:
            options["max_new_tokens"] = min(row.get("max_tokens", room), room)
        with reported_as(CheckError, "transformers' generate fails"):
            ids, mask = given["input_ids"], given["attention_mask"]
            (tokens,) = self._model.generate(input_ids=ids, attention_mask=mask, do_sample=False, **options)
        text = self.tokenizer.decode(tokens[start:], skip_special_tokens=True)
        end = min((text.index(stop) for stop in self.generation.stop_strings if stop in text), default=None)
        return {"text_output": text[:end]}

    def _tokenized(self, row: Row) -> Any:
        options: dict[str, Any] = {"return_tensors": "pt"}
        if self._settings.truncate:
            options |= {"truncation": True, "max_length": self._settings.max_tokens}
        if "messages" not in row and "chat" not in row:
            return self.tokenizer(row["text_input"], return_attention_mask=True, verbose=False, **options)
        messages = json.loads(row.get("messages") or _as_json([("user", row["text_input"])]))
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **options)

    def _streamed(self, whole: Case) -> Compared:
        request = whole.inputs | {"stream": np.array([[True]])}
        pieces = self.answer(request)["text_output"]
        with at("as a stream"):
            self.require_same({"text_output": as_bytes([[b"".join(pieces.flat)]])}, whole.outputs)
        return Compared(
            Case(whole.sizes, request, {"text_output": pieces}, "a stream"), is_private=Compared(whole).has_tie
        )


def _as_json(turns: Any) -> str:
    return json.dumps([{"role": role, "content": content} for role, content in turns])


make_builder = GenerateBuilder
