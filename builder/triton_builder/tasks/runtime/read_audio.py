"""Decodes an audio file, and runs the model's own feature extractor on it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .audio import decode_audio
from .folder import load_feature_extractor, load_settings
from .interfaces import Array, Arrays, OutsideDims, Row


@dataclass(frozen=True)
class AudioSettings:
    min_length: int  # of the first axis of the features: samples or frames
    max_length: int
    is_waveform: bool
    frame: int = 0  # the samples for each of a CTC model's outputs; with it, longer audio is cut into windows
    margin: int = 0  # the samples at each end of such a window that are only context


class Reader:
    def __init__(self, folder: Path) -> None:
        self._extractor = load_feature_extractor(folder)
        self.settings = load_settings(folder, AudioSettings)
        self.rate: int = self._extractor.sampling_rate

    def read(self, row: Row) -> list[Arrays]:
        return [self.features(window) for window in self._windows(decode_audio(row, self.rate))]

    def features(self, samples: Array) -> Arrays:
        settings, seconds = self.settings, len(samples) / self.rate
        if settings.is_waveform:
            self._require_within(len(samples), seconds)
        try:
            made = self._extractor(samples, sampling_rate=self.rate, return_tensors="np")
        except ValueError as error:
            raise OutsideDims(f"audio lasts {seconds:.4g} seconds, and gives no features: {error}") from None
        name = self._extractor.model_input_names[0]
        main = made[name][0]
        self._require_within(len(main), seconds)
        if not np.isfinite(main).all():
            raise OutsideDims("audio is silent, and this model's features divide by its variance")
        mask = made["attention_mask"][0] if "attention_mask" in made else np.ones(len(main), np.int8)
        return {name: main, "attention_mask": mask}

    def _require_within(self, length: int, seconds: float) -> None:
        least, greatest = self.settings.min_length, self.settings.max_length
        if not least <= length <= greatest:
            per_second = self.rate if self.settings.is_waveform else max(length, 1) / seconds
            bound = f"at least {least / per_second:.3g}" if length < least else f"at most {greatest / per_second:.3g}"
            raise OutsideDims(f"audio lasts {seconds:.4g} seconds, and this model takes {bound}")

    def _windows(self, samples: Array) -> list[Array]:
        longest, margin = self.settings.max_length, self.settings.margin
        if len(samples) <= longest or not margin:
            return [samples]
        size = longest - longest % self.settings.frame
        return [samples[start : start + size] for start in range(0, len(samples) - 2 * margin, size - 2 * margin)]
