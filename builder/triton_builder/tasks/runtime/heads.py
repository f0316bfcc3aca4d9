"""The tasks `embed`, `rerank` and `classify`: what each makes of its model's output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .interfaces import Array, Arrays
from .unary import UnaryTask


class Embed(UnaryTask):
    def finish(self, outputs: Sequence[Array], pieces: Sequence[Arrays]) -> dict[str, Any]:
        if (vector := outputs[0]).ndim == 2:  # one for each token
            states = vector[pieces[0]["attention_mask"] == 1]
            pooled = {"mean": states.mean(0), "max": states.max(0), "cls": states[0], "last": states[-1]}
            vector = pooled[self.settings["pooling"]]
        return {"embedding": vector / max(np.linalg.norm(vector), 1e-12) if self.settings["normalize"] else vector}

    def unpadded(self, output: Array, length: int) -> Array:
        if output.ndim == 1:
            return output
        return output[-length:] if self.settings["model"]["padding_side"] == "left" else output[:length]


class Rerank(UnaryTask):
    def finish(self, outputs: Sequence[Array], pieces: Sequence[Arrays]) -> dict[str, Any]:
        return {"score": _activated(outputs[0], self.settings["activation"])}


class Classify(UnaryTask):
    def finish(self, outputs: Sequence[Array], pieces: Sequence[Arrays]) -> dict[str, Any]:
        label = self.settings["labels"][outputs[0].argmax()]
        return {"scores": _activated(outputs[0], self.settings["activation"]), "label": label}


def _activated(logits: Array, activation: str) -> Array:
    if activation == "softmax":
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits.astype(np.float64))))
    return np.exp(-np.logaddexp(0, -logits)) if activation == "sigmoid" else logits
