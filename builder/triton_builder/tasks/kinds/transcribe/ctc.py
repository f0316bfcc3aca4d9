"""`transcribe` for a CTC model."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers

from triton_builder.core.cases import Arrays, as_bytes
from triton_builder.core.contract import Tensor
from triton_builder.tasks.folder import save_tokenizer
from triton_builder.tasks.media.audio import Audio
from triton_builder.tasks.outcome import up_to_tie
from triton_builder.tasks.runtime.ctc import Ctc, CtcSettings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.single_pass import Pass
from triton_builder.tasks.single_pass import SinglePassBuilder
from triton_builder.tasks.tensors import columns


class CtcBuilder(SinglePassBuilder):
    runtime = Ctc
    ranks = (3,)
    medium: Audio
    served: Ctc

    def make_medium(self) -> Audio:
        audio = Audio(self.reference)
        if not self._convolutions:  # they tell which frames of a padded row are its own
            audio.padding_sides = ()
        elif self.is_plain and audio.settings.is_waveform:
            audio.cut_into_windows(self.config.inputs_to_logits_ratio)
        return audio

    def settings(self) -> CtcSettings:
        return CtcSettings(self._convolutions)

    def write(self) -> None:
        save_tokenizer(self.reference.files.tokenizer, self.folder)

    def outputs(self) -> list[Tensor]:
        return columns("string", "text")

    def library_answer(self, row: Row) -> Row:
        sound, audio = self.medium.for_library(row), self.medium.settings
        options = {}
        if audio.margin and len(sound) > audio.max_length:
            options["chunk_length_s"] = (audio.max_length - audio.max_length % audio.frame) / self.medium.rate
        return {"text": self._pipeline(sound, **options)["text"]}

    def without_ties(self, row: Row, passes: Sequence[Pass], expected: Arrays, tolerance: float) -> Arrays:
        """Returns the transcript up to the first tie that would change it."""
        frames = self.served.joined(passes)
        second, best = np.argsort(frames, -1)[:, -2:].T
        gaps = np.diff(np.sort(frames, -1)[:, -2:])[:, 0]
        whole, before_tie = self.served.spelt(best), None
        for frame in np.flatnonzero(gaps <= 2 * tolerance * np.sqrt(np.mean(frames**2))):
            if self.served.spelt(np.where(np.arange(len(best)) == frame, second, best)) != whole:
                before_tie = self.served.spelt(best[:frame])
                break
        return {"text": as_bytes([[up_to_tie(expected["text"].item().decode(), before_tie)]])}

    @functools.cached_property
    def _pipeline(self) -> Any:
        kind = transformers.AutomaticSpeechRecognitionPipeline
        return self.pipeline(kind, "logits", tokenizer=self.reference.files.tokenizer)

    @property
    def _convolutions(self) -> list[tuple[int, int]]:
        kernels, strides = (getattr(self.config, key, ()) for key in ("conv_kernel", "conv_stride"))
        return list(zip(kernels, strides, strict=True))
