"""Audio, as a waveform or as the features that the model's own extractor makes of one."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.contract import Dim
from triton_builder.core.errors import InputError
from triton_builder.tasks import samples
from triton_builder.tasks.folder import save_processor
from triton_builder.tasks.media.base import SHORTER, Medium, Samples
from triton_builder.tasks.reference import LibraryReference
from triton_builder.tasks.runtime.folder import save_settings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.read_audio import AudioSettings

MARGIN_SHARE = 6  # a sixth at each end of a window is only context, as in transformers' pipeline
SHORTEST_SECONDS = 0.1
FIXED_SECONDS = 60  # the most audio for features of a fixed size


class Audio(Medium):
    name = "audio"
    example = {"audio": "@your.wav"}

    def __init__(self, reference: LibraryReference, model: str | None = None) -> None:
        super().__init__(reference, model)
        self.extractor = reference.files.audio
        self.rate: int = self.extractor.sampling_rate
        main = self.extractor.model_input_names[0]
        self.features = (main, "attention_mask")
        length = self.sizes_of(0)
        if length.step > 1:
            raise InputError("audio may have any length, so the dim of that length takes no step")
        self.settings = self._settings_for(length)
        if self.settings.is_waveform:
            self.padding_sides = ("right",)
            self.padding_values = {main: self.extractor.padding_value, "attention_mask": 0}

    def cut_into_windows(self, frame: int) -> None:
        """Lets the task take audio beyond the dim. `frame` is the number of samples for each of the model's outputs."""
        margin = round(self.settings.max_length // frame / MARGIN_SHARE) * frame
        self.settings = dataclasses.replace(self.settings, frame=frame, margin=margin)

    def write(self, folder: Path) -> None:
        save_processor(self.extractor, folder)
        save_settings(folder, self.settings)

    def usual_samples(self) -> Samples:
        return {f"{seconds} s of speech": self._row(self._speech(seconds)) for seconds in (4, 2, 7)}

    def unusual_samples(self) -> Samples:
        rows = {
            f"stereo at {samples.STEREO_RATE} Hz": {"audio": samples.stereo_file(self._speech(3), self.rate)},
            "silence": self._row(0 * self._speech(1)),
            "a moment": {"audio": samples.audio_file(self._speech(SHORTEST_SECONDS), self.rate, "WAV")},
        }
        if self.settings.margin:
            rows["audio longer than a window"] = self._row(self._speech(1.1 * self.settings.max_length / self.rate))
        return rows

    def shortened(self, row: Row) -> Row | None:
        sound = self.for_library(row)
        kept = int(len(sound) * SHORTER)
        return self._row(sound[:kept]) if kept >= SHORTEST_SECONDS * self.rate else None

    def for_library(self, row: Row) -> Any:
        return samples.mono_samples(row["audio"], self.rate)

    def pipeline_parts(self) -> dict[str, Any]:
        return {"feature_extractor": self.extractor}

    def completed(self, features: Arrays) -> Arrays:
        return {"attention_mask": np.ones(len(features[self.features[0]]), np.int64)} | features

    def _settings_for(self, length: Dim) -> AudioSettings:
        """Tries the extractor, to learn how much of a recording needs decoding."""
        one, two = self._features_of(1), self._features_of(2)
        if one.ndim == 1:
            return AudioSettings(length.min, length.max, is_waveform=True, max_samples=length.max)
        if frames_per_second := len(two) - len(one):
            # With a second to spare: the features themselves tell whether they fit.
            max_samples = round((length.max / frames_per_second + 1) * self.rate)
            return AudioSettings(length.min, length.max, is_waveform=False, max_samples=max_samples)
        drops_the_rest = np.array_equal(self._features_of(FIXED_SECONDS), self._features_of(2 * FIXED_SECONDS))
        return AudioSettings(length.min, length.max, False, FIXED_SECONDS * self.rate, drops_the_rest)

    def _features_of(self, seconds: int) -> Array:
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, seconds * self.rate).astype(np.float32)
        return np.asarray(self.extractor(noise, sampling_rate=self.rate, return_tensors="np")[self.features[0]][0])

    def _speech(self, seconds: float) -> Array:
        shortest = self.settings.min_length if self.settings.is_waveform else 0
        speech = samples.mono_samples(samples.SPEECH.read_bytes(), self.rate)
        return np.resize(speech, max(int(seconds * self.rate), shortest))

    def _row(self, sound: Array) -> Row:
        return {"audio": samples.audio_file(sound, self.rate)}
