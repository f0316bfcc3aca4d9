"""Turns an audio file into a normalised waveform, Whisper's features, or Kaldi's filter banks."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .audio import filter_banks, log_mel, read_audio
from .interfaces import FILTERS, Array, Arrays, BadRequest, Settings


class Reader:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._settings = settings
        self._filters = np.load(folder / FILTERS) if settings["features"] != "waveform" else np.empty(0)

    def read(self, row: Mapping[str, bytes]) -> list[Arrays]:
        settings = self._settings
        samples = read_audio(row["audio"], settings["rate"])
        if settings["features"] == "waveform":
            return [self._waveform(window) for window in self._windows(samples)]
        if settings["features"] == "log_mel":
            fitted = np.pad(samples[: settings["most"]], (0, max(settings["most"] - len(samples), 0)))
            return [{"input_features": log_mel(fitted, self._filters, settings["hop"])}]
        banks = filter_banks(samples, self._filters, settings["frames"])
        return [{"input_values": (banks - settings["mean"]) / settings["deviation"]}]

    def _windows(self, samples: Array) -> list[Array]:
        fewest, most, margin, rate = (self._settings[key] for key in ("fewest", "most", "margin", "rate"))
        if len(samples) < fewest or (len(samples) > most and not margin):
            takes = f"at least {fewest / rate:g}" if len(samples) < fewest else f"at most {most / rate:g}"
            raise BadRequest(f"audio lasts {len(samples) / rate:.4g} seconds, and this model takes {takes}")
        if len(samples) <= most:
            return [samples]
        size = most - most % self._settings["frame"]
        return [samples[start : start + size] for start in range(0, len(samples) - 2 * margin, size - 2 * margin)]

    def _waveform(self, samples: Array) -> Arrays:
        if self._settings["normalize"]:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(1e-7))
        return {"input_values": samples, "attention_mask": np.ones(len(samples), np.int8)}
