"""`detect`. Its reference is transformers' pipeline for object detection."""

import functools
import inspect
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers

from triton_builder.core.contract import Tensor
from triton_builder.core.errors import InputError
from triton_builder.sources.huggingface.draft import DraftedModel
from triton_builder.tasks.media.base import Samples
from triton_builder.tasks.runtime.detect import DEFAULT_THRESHOLD, Detect, DetectSettings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.single_pass import SinglePassBuilder
from triton_builder.tasks.tensors import columns

OUTPUTS = ("logits", "pred_boxes")
FEW = 4  # detections in a sample; among more, some would tie


def model_for(drafted: DraftedModel) -> str | None:
    has_boxes = set(OUTPUTS) <= set(drafted.outputs[drafted.last])
    return (
        drafted.last if has_boxes and type(drafted.config) in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING else None
    )


class DetectBuilder(SinglePassBuilder):
    runtime = Detect
    ranks = (3,)
    options = columns("float32", "threshold", optional=True)

    def model_outputs(self, names: Sequence[str]) -> list[str]:
        return list(OUTPUTS)

    def settings(self) -> DetectSettings:
        return DetectSettings(self._labels, self._top_k)

    def outputs(self) -> list[Tensor]:
        return columns("string", "detections", holds_json=True)

    def samples(self) -> tuple[Samples, Samples]:
        """Nothing is in these images, so each gets a threshold at which the model finds something all the same."""
        usual, unusual = super().samples()
        default = {"the default threshold": next(iter(usual.values()))}
        return self._with_thresholds(usual), default | self._with_thresholds(unusual)

    def library_answer(self, row: Row) -> Row:
        return {"detections": json.dumps(self._found(row, row.get("threshold", DEFAULT_THRESHOLD)))}

    def _with_thresholds(self, rows: Samples) -> Samples:
        fitting = self.medium.fitting(rows, self.served.reader)
        return {why: row | {"threshold": self._threshold(row)} for why, row in fitting.items()}

    def _threshold(self, row: Row) -> float:
        """Returns the middle of the widest gap among the best scores."""
        best = np.array([*sorted((one["score"] for one in self._found(row, 0)), reverse=True), 0][: FEW + 1])
        widest = np.argmax(best[:-1] - best[1:])
        return float(np.float32(best[widest : widest + 2].mean()))

    def _found(self, row: Row, threshold: float) -> list[dict[str, Any]]:
        return list(self._pipeline(self.medium.for_library(row), threshold=threshold))

    @functools.cached_property
    def _pipeline(self) -> Any:
        return self.pipeline(transformers.ObjectDetectionPipeline, *OUTPUTS, labels=self._labels)

    @property
    def _labels(self) -> list[str]:
        return self.labels(self.width if self._top_k else self.width - 1)

    @property
    def _top_k(self) -> int | None:
        """The processors that rank pairs of a query and a class say so in their arguments."""
        processor = self.reference.files.image
        if not hasattr(processor, "post_process_object_detection"):
            raise InputError(f"its {type(processor).__name__} is not that of a detector")
        arguments = inspect.signature(processor.post_process_object_detection).parameters
        if "top_k" in arguments:
            return int(arguments["top_k"].default)
        return self.shapes["logits"][1] if "use_focal_loss" in arguments else None


make_builder = DetectBuilder
