"""`embed`. Its reference is `SentenceTransformer.encode`, or for images the pipeline for their features."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from triton_builder.core.contract import BATCH, Tensor
from triton_builder.sources.huggingface.draft import DraftedModel
from triton_builder.tasks.builder import TaskBuilder
from triton_builder.tasks.media.base import Samples
from triton_builder.tasks.reference import LibraryReference
from triton_builder.tasks.runtime.embed import POOLINGS, Embed, EmbedSettings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.sentences import SentencesBuilder
from triton_builder.tasks.single_pass import SinglePassBuilder
from triton_builder.tasks.tensors import columns

DIMENSIONS = columns("int32", "dimensions", optional=True)


def model_for(drafted: DraftedModel) -> str | None:
    for model, outputs in drafted.outputs.items():
        is_text = drafted.is_chain and "embedding" in outputs
        # A draft has a pooler_output only for an image encoder.
        is_image = "pooler_output" in outputs or (len(drafted.outputs) > 1 and model.endswith("_image"))
        if is_text or is_image:
            return model
    return None


def make_builder(reference: LibraryReference, folder: Path) -> TaskBuilder:
    kind = TextEmbedBuilder if reference.project.medium_of(reference.name) == "text" else ImageEmbedBuilder
    return kind(reference, folder)


class TextEmbedBuilder(SentencesBuilder):
    runtime = Embed
    library_class = "SentenceTransformer"
    usual_outputs = ("embedding", "logits")
    ranks = (2, 3)
    options = [*SentencesBuilder.options, *DIMENSIONS, *columns("bool", "return_num_input_tokens", optional=True)]

    @property
    def is_plain(self) -> bool:
        """Its own `args.pooling` is the user's choice, which replaces the library's modules."""
        is_pooled_by_the_spec = self._is_pooled and not self.exports_chain
        return super().is_plain and not is_pooled_by_the_spec

    def settings(self) -> EmbedSettings:
        if self._is_pooled:
            return EmbedSettings(self.library.truncate_dim)
        modes = [step.pooling_mode for step in self.library if hasattr(step, "pooling_mode")]
        pooling = next((mode for mode in modes if isinstance(mode, str) and mode in POOLINGS), "mean")
        normalizes = any(type(step).__name__ == "Normalize" for step in self.library)
        return EmbedSettings(self.library.truncate_dim, pooling, normalizes)

    def outputs(self) -> list[Tensor]:
        width = min(self.width, self.library.truncate_dim or self.width)
        return [_embedding(width), *columns("int32", "num_input_tokens")]

    def samples(self) -> tuple[Samples, Samples]:
        usual, unusual = super().samples()
        return usual, unusual | _shorter(usual)

    def around_stand_in(self, library: Any) -> None:
        from sentence_transformers.sentence_transformer.modules import Pooling

        if self._is_pooled:
            del library[1:]
            library[0].module_output_name = "sentence_embedding"
        elif len(library) == 1:
            library.append(Pooling(self.width))

    def ask(self, library: Any, row: Row) -> Row:
        options = {"prompt_name": self.prompt_name(row), "truncate_dim": row.get("dimensions")}
        return {"embedding": library.encode(self.medium.for_library(row), show_progress_bar=False, **options)}

    @property
    def _is_pooled(self) -> bool:
        return len(self.shapes[self.output]) == 2


class ImageEmbedBuilder(SinglePassBuilder):
    runtime = Embed
    usual_outputs = ("embedding", "pooler_output", "logits")
    ranks = (2, 4)  # a convolutional network pools to [batch, channels, 1, 1]
    options = DIMENSIONS

    @property
    def is_plain(self) -> bool:
        return super().is_plain and self.output == "pooler_output"

    def settings(self) -> EmbedSettings:
        return EmbedSettings()

    def outputs(self) -> list[Tensor]:
        return [_embedding(math.prod(self.shapes[self.output]))]

    def samples(self) -> tuple[Samples, Samples]:
        usual, unusual = super().samples()
        return usual, unusual | _shorter(usual)

    def library_answer(self, row: Row) -> Row:
        vector = np.ravel(self._pipeline(self.medium.for_library(row), pool=True))
        return {"embedding": vector[: row.get("dimensions")]}

    @functools.cached_property
    def _pipeline(self) -> Any:
        return self.pipeline(transformers.ImageFeatureExtractionPipeline, "pooler_output")


def _embedding(width: int) -> Tensor:
    return Tensor(name="embedding", dtype="float32", shape=(BATCH, width), width_varies=True)


def _shorter(usual: Samples) -> Samples:
    return {"fewer dimensions": next(iter(usual.values())) | {"dimensions": 1}}
