"""The features of the Audio Spectrogram Transformer, whose own extractor needs torch."""

from typing import Any

import numpy as np
from transformers import audio_utils

from .interfaces import Array

# Kaldi's, at 16 kHz.
FRAME, HOP, FFT, LOWEST_HZ, PREEMPHASIS = 400, 160, 512, 20, 0.97


class FilterBanks:
    model_input_names = ("input_values",)

    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` are those that the extractor saves."""
        self._settings = settings
        self.sampling_rate: int = settings["sampling_rate"]
        bands = FFT // 2 + 1, settings["num_mel_bins"], LOWEST_HZ, self.sampling_rate // 2, self.sampling_rate
        self._filters = audio_utils.mel_filter_bank(*bands, mel_scale="kaldi", triangularize_in_mel_space=True)

    def __call__(self, samples: Array, **_: object) -> dict[str, Array]:
        settings, frames = self._settings, self._settings["max_length"]
        if len(samples) < FRAME:
            raise ValueError("it is shorter than one frame")
        levels = audio_utils.spectrogram(
            samples[: FRAME + HOP * (frames - 1)],
            np.hanning(FRAME),
            FRAME,
            HOP,
            FFT,
            power=2.0,
            center=False,
            preemphasis=PREEMPHASIS,
            remove_dc_offset=True,
            mel_filters=self._filters,
            mel_floor=float(np.finfo(np.float32).eps),
            log_mel="log",
        ).T
        padded = np.pad(levels, [(0, frames - len(levels)), (0, 0)])
        if settings["do_normalize"]:
            padded = (padded - settings["mean"]) / (2 * settings["std"])
        return {"input_values": padded[None]}
