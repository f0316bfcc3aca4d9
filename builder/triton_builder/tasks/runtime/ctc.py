"""The task `transcribe`, for a CTC model."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .interfaces import Array, Arrays
from .unary import UnaryTask, length_of
from .utf8 import cleaned_up


class TranscribeCtc(UnaryTask):
    def finish(self, outputs: Sequence[Array], pieces: Sequence[Arrays]) -> dict[str, Any]:
        return {"text": self.spelt(self.joined(outputs, pieces).argmax(-1))}

    def unpadded(self, output: Array, length: int) -> Array:
        for kernel, stride in self.settings["convolutions"]:
            length = (length - kernel) // stride + 1
        return output[:length]

    def joined(self, outputs: Sequence[Array], pieces: Sequence[Arrays]) -> Array:
        """Returns the logits of overlapping windows as one sequence. Each frame comes from the window around it."""
        if len(outputs) == 1:
            return outputs[0]
        frame, margin, kept = self.settings["reader"]["frame"], self.settings["reader"]["margin"], []
        for index, (logits, length) in enumerate(zip(outputs, map(length_of, pieces), strict=True)):
            count = round(length / frame)
            cut = round(margin / length * count)
            kept.append(logits[cut if index else 0 : count - (cut if index + 1 < len(outputs) else 0)])
        return np.concatenate(kept)

    def spelt(self, frames: Array) -> str:
        letters = self.settings["letters"]  # the blank is empty
        text = "".join(letters[token] for token, _ in itertools.groupby(frames)).strip()
        return cleaned_up(text) if self.settings["cleans_up"] else text
