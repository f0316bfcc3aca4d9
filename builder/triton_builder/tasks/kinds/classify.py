"""`classify`. Its reference is transformers' pipeline for the classification of texts, images or audio."""

import functools
from typing import Any

import numpy as np
import transformers

from triton_builder.core.contract import BATCH, Tensor
from triton_builder.sources.huggingface.draft import DraftedModel
from triton_builder.sources.labels import write_labels
from triton_builder.tasks.media.text import Text
from triton_builder.tasks.runtime.classify import Classify, ClassifySettings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.single_pass import SinglePassBuilder
from triton_builder.tasks.tensors import columns

CLASSES = (
    "ForSequenceClassification",
    "ForImageClassification",
    "ForImageClassificationWithTeacher",
    "ForAudioClassification",
)
PIPELINES = {
    "text": "TextClassificationPipeline",
    "image": "ImageClassificationPipeline",
    "audio": "AudioClassificationPipeline",
}


def model_for(drafted: DraftedModel) -> str | None:
    """A model of one logit may be a cross-encoder. Unless its files tell, it gets both tasks."""
    only_scores_pairs = drafted.is_cross_encoder and drafted.config.num_labels == 1
    return drafted.last if drafted.is_a(*CLASSES) and not only_scores_pairs else None


class ClassifyBuilder(SinglePassBuilder):
    runtime = Classify
    ranks = (1, 2)
    scales = {"scores": 1}

    def settings(self) -> ClassifySettings:
        return ClassifySettings(self._activation, self.labels(self.width))

    def outputs(self) -> list[Tensor]:
        return [Tensor(name="scores", dtype="float32", shape=(BATCH, self.width)), *columns("string", "label")]

    def write(self) -> None:
        write_labels(self.folder.parent, {"scores": self.labels(self.width)})

    def evidence(self) -> dict[str, Any]:
        return super().evidence() | {"probabilities": [] if self._activation == "none" else ["scores"]}

    def library_answer(self, row: Row) -> Row:
        options = dict(self.medium.settings.options) if isinstance(self.medium, Text) else {}
        if self.reference.task.activation:
            options["function_to_apply"] = self.reference.task.activation
        ranked = self._pipeline(self.medium.for_library(row), top_k=self.width, **options)
        scores = np.zeros(self.width)
        scores[[int(one["label"]) for one in ranked]] = [one["score"] for one in ranked]
        return {"scores": scores, "label": self.labels(self.width)[int(ranked[0]["label"])]}

    @functools.cached_property
    def _pipeline(self) -> Any:
        numbers = list(map(str, range(self.width)))  # two classes may have one name
        return self.pipeline(getattr(transformers, PIPELINES[self.takes]), "logits", labels=numbers)

    @property
    def _activation(self) -> str:
        problem = self.config.problem_type
        if self.reference.task.activation:
            return self.reference.task.activation
        if problem == "regression":
            return "none"
        is_yes_or_no = self.width == 1 and self.takes != "audio"  # the audio pipeline takes a softmax even so
        return "sigmoid" if problem == "multi_label_classification" or is_yes_or_no else "softmax"


make_builder = ClassifyBuilder
