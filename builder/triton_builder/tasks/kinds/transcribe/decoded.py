"""What `transcribe` does alike for every speech encoder-decoder."""

import dataclasses
import functools
import itertools
from typing import Any

import transformers

from triton_builder.core.cases import Case, as_bytes
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import CheckError, InputError, at
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.tasks.decoding import DecodingBuilder
from triton_builder.tasks.media.audio import Audio
from triton_builder.tasks.media.base import Samples
from triton_builder.tasks.outcome import Compared, merged_case, up_to_tie
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.samples import mono_samples
from triton_builder.tasks.tensors import one_row

MERGED_ROWS = 3


class TranscriptBuilder(DecodingBuilder):
    def samples(self) -> tuple[Samples, Samples]:
        """Returns the usual rows and the unusual ones."""
        raise NotImplementedError

    def pipeline_options(self, row: Row, sound: Any) -> dict[str, Any]:
        raise NotImplementedError

    def settled_tokens(self, tokens: list[int]) -> list[int]:
        """Returns those of the tokens before a tie that no later choice can take back."""
        return tokens

    def example(self) -> dict[str, str | int]:
        return Audio.example

    def rows_to_check_on(self) -> Samples:
        return self.samples()[0]

    def compare(self) -> list[Compared]:
        usual, unusual = self.samples()
        compared = [dataclasses.replace(self._compared(why, row), is_usual=True) for why, row in usual.items()]
        certain = [one.case for one in compared if not one.proves_nothing]
        compared += [self._compared(why, row) for why, row in unusual.items()]
        for file in self.reference.task.examples:
            own = self._compared(file, {"audio": self.reference.project.path(file).read_bytes()})
            compared.append(dataclasses.replace(own, is_private=True))
        if certain:
            rows = list(itertools.islice(itertools.cycle(certain), MERGED_ROWS))
            compared.append(merged_case(self.answer, rows, self.standard))
        return compared

    @property
    def encoder(self) -> str:
        if not self.decoder.encoder:
            raise InputError(f"{self.reference.task.model} has no encoder", "For text, the task is generate.")
        return self.decoder.encoder[0]

    def _compared(self, why: str, row: Row) -> Compared:
        request = one_row(row, self.contract.inputs)
        with at(why):
            got = self.answer(request)
            text, beams_tie = got["text"].item().decode(), self.local.beams_tie(request, got)
            choices = self.local.choices
            # Each is None if there is no tie, and empty if one comes at once.
            before_fp32_tie = "" if beams_tie else self._text_before([choice.is_tie_in_fp32 for choice in choices])
            before_served_tie = "" if beams_tie else self._text_before([choice.is_tie for choice in choices])
            theirs = one_row(self._library_answer(row), self.contract.outputs)
            if before_fp32_tie is None:
                self.require_same(got, theirs)
            else:  # only our side knows where the tie is, so the library's text must begin as ours does
                self.require_same(theirs, {"text": as_bytes([[up_to_tie(text, before_fp32_tie)]])})
        expected = got if before_served_tie is None else {"text": as_bytes([[up_to_tie(text, before_served_tie)]])}
        return Compared(Case({BATCH: 1}, request, expected, why))

    def _text_before(self, ties: list[bool]) -> str | None:
        """Returns the text that the last request had settled before its first tie. None if it had no tie."""
        if not any(ties):
            return None
        choices = self.local.choices
        vocabulary = max(choice.options for choice in choices)  # a language is chosen among fewer
        tokens = [choice.index for choice in choices[: ties.index(True)] if choice.options == vocabulary]
        return str(self.tokenizer.decode(self.settled_tokens(tokens), skip_special_tokens=True)).strip()

    def _library_answer(self, row: Row) -> Row:
        with reported_as(InputError, "it cannot be read"):
            sound = mono_samples(row["audio"], self.reference.files.audio.sampling_rate)
        options = self.pipeline_options(row, sound)
        # Where the config says nothing, the pipeline would search five beams, and `generate` itself keeps one.
        options["generate_kwargs"]["num_beams"] = self.generation.num_beams
        with reported_as(CheckError, "transformers' pipeline fails"):
            return self.as_answer(self._pipeline(sound, **options), row)

    def as_answer(self, result: dict[str, Any], row: Row) -> Row:
        return {"text": result["text"].strip()}

    @functools.cached_property
    def _pipeline(self) -> Any:
        parts = {"tokenizer": self.tokenizer, "feature_extractor": self.reference.files.audio}
        return transformers.AutomaticSpeechRecognitionPipeline(
            self.library_model(), device=self.reference.device, **parts
        )
