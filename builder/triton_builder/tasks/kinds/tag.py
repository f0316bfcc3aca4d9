"""`tag`. Its reference is transformers' pipeline for token classification, with the simple aggregation."""

import functools
import json
from typing import Any

import transformers

from triton_builder.core.contract import Tensor
from triton_builder.sources.huggingface.draft import DraftedModel
from triton_builder.tasks.media.text import Text
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.tag import Tag, TagSettings
from triton_builder.tasks.single_pass import SinglePassBuilder
from triton_builder.tasks.tensors import columns


def model_for(drafted: DraftedModel) -> str | None:
    return drafted.last if drafted.is_a("ForTokenClassification") else None


class TagBuilder(SinglePassBuilder):
    runtime = Tag
    ranks = (3,)

    def make_medium(self) -> Text:
        options = {"truncation": True, "return_special_tokens_mask": True, "return_offsets_mapping": True}
        return Text(self.reference, options=options)

    def settings(self) -> TagSettings:
        return TagSettings(self.labels(self.width))

    def outputs(self) -> list[Tensor]:
        return columns("string", "entities", holds_json=True)

    def library_answer(self, row: Row) -> Row:
        entities = self._pipeline(self.medium.for_library(row), aggregation_strategy="simple")
        return {"entities": json.dumps(entities, default=lambda number: number.item())}

    @functools.cached_property
    def _pipeline(self) -> Any:
        return self.pipeline(transformers.TokenClassificationPipeline, "logits", labels=self.labels(self.width))


make_builder = TagBuilder
