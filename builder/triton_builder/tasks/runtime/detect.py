"""The task `detect` in the server. transformers' own post-processing needs torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .activations import sigmoid, softmax
from .folder import load_settings
from .interfaces import Array, BadRequest, Row
from .single_pass import Pass, SinglePass

DEFAULT_THRESHOLD = 0.5  # the pipeline's
EDGES = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class DetectSettings:
    labels: list[str]
    # How many pairs of a query and a class to keep, ranked by their sigmoids as in RT-DETR.
    # None means as in DETR: each query has one class, by a softmax whose last class is "no object".
    top_k: int | None


class Detect(SinglePass):
    def load(self, folder: Path) -> None:
        self._settings = load_settings(folder, DetectSettings)

    def finish(self, row: Row, passes: Sequence[Pass]) -> Row:
        threshold = row.get("threshold", DEFAULT_THRESHOLD)
        if not 0 <= threshold <= 1:
            raise BadRequest(f"threshold must be from 0 to 1, not {threshold:g}")
        logits, boxes = passes[0].outputs
        edges = _edges(boxes, passes[0].features["image_size"])
        detections = [
            {"score": score, "label": self._settings.labels[label], "box": dict(zip(EDGES, edges[query], strict=True))}
            for query, label, score in candidates(logits, self._settings.top_k)
            if score > threshold
        ]
        return {"detections": json.dumps(detections, ensure_ascii=False)}


def candidates(logits: Array, top_k: int | None) -> list[tuple[int, int, float]]:
    """Returns the query, the class and the score of each."""
    if top_k is None:
        scores = softmax(logits)[:, :-1]
        queries, labels = np.arange(len(scores)), scores.argmax(-1)
    else:
        scores = sigmoid(logits)
        best = np.argsort(-logits, axis=None, kind="stable")[:top_k]
        queries, labels = np.divmod(best, logits.shape[1])
    return list(zip(queries.tolist(), labels.tolist(), scores[queries, labels].tolist(), strict=True))


def _edges(boxes: Array, image_size: Array) -> list[list[int]]:
    """Turns centres and sizes, as shares of the image, into edges in its pixels."""
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    shares = np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)
    return list((shares * np.tile(image_size, 2).astype(np.float32)).astype(int).tolist())
