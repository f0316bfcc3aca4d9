"""Decodes an audio file, and runs the model's own feature extractor on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .audio import Recording
from .folder import load_feature_extractor, load_settings
from .interfaces import Array, Arrays, OutsideDims, Row
from .request import Usage
from .rows import file_in


@dataclass(frozen=True)
class AudioSettings:
    min_length: int  # of the first axis of the features: samples or frames
    max_length: int
    is_waveform: bool
    max_samples: int  # no more are decoded for one window
    drops_the_rest: bool = False  # whether its features ignore what follows those, as Whisper's do
    frame: int = 0  # the samples for each of a CTC model's outputs; with it, longer audio is cut into windows
    margin: int = 0  # the samples at each end of such a window that are only context


class Reader:
    def __init__(self, folder: Path) -> None:
        self._extractor = load_feature_extractor(folder)
        self.settings = load_settings(folder, AudioSettings)
        self.rate: int = self._extractor.sampling_rate

    def read(self, row: Row, usage: Usage) -> Iterator[Arrays]:
        """Yields a row's features: once, or for each window if the audio is longer than the model takes."""
        recording = Recording(file_in(row, "audio"), self.rate)
        for window in self._windows(recording):
            yield self.features(window)
        usage.audio_seconds += recording.decoded / self.rate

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

    def _windows(self, recording: Recording) -> Iterator[Array]:
        settings = self.settings
        samples = recording.between(0, settings.max_samples + 1)
        if len(samples) <= settings.max_samples or settings.drops_the_rest:
            yield samples
            return
        if not settings.margin:
            seconds = settings.max_samples / self.rate
            raise OutsideDims(f"audio is too long: this model takes at most {seconds:.3g} seconds")
        size = settings.max_length - settings.max_length % settings.frame
        start = 0
        while len(window := recording.between(start, start + size)) > 2 * settings.margin:
            yield window
            start += size - 2 * settings.margin
