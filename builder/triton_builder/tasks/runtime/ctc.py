"""The task `transcribe` in the server, for a CTC model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .folder import load_settings, load_tokenizer
from .interfaces import Array, Row
from .single_pass import Pass, SinglePass, length_of


@dataclass(frozen=True)
class CtcSettings:
    convolutions: list[tuple[int, int]]  # the kernel and the stride of each that shortens the audio


class Ctc(SinglePass):
    def load(self, folder: Path) -> None:
        self._settings = load_settings(folder, CtcSettings)
        self._tokenizer = load_tokenizer(folder)

    def reduced(self, done: Pass) -> Pass:
        """An hour's samples and logits could take gigabytes, so only their number and each frame's token stay."""
        return Pass({"input_values": np.broadcast_to(0, length_of(done.features))}, [done.outputs[0].argmax(-1)])

    def finish(self, row: Row, passes: Sequence[Pass]) -> Row:
        return {"text": self.spelt(self.joined(passes))}

    def unpadded(self, output: Array, length: int) -> Array:
        for kernel, stride in self._settings.convolutions:
            length = (length - kernel) // stride + 1
        return output[:length]

    def joined(self, passes: Sequence[Pass]) -> Array:
        """Returns the outputs of overlapping windows as one sequence. Each frame comes from the window around it."""
        if len(passes) == 1:
            return passes[0].outputs[0]
        audio, kept = self.reader.settings, []
        for window in passes:
            samples = length_of(window.features)
            frames = round(samples / audio.frame)
            margin = round(audio.margin / samples * frames)
            start = 0 if window is passes[0] else margin
            end = frames if window is passes[-1] else frames - margin
            kept.append(window.outputs[0][start:end])
        return np.concatenate(kept)

    def spelt(self, frames: Array) -> str:
        return str(self._tokenizer.decode(frames.tolist(), skip_special_tokens=False))
