"""Whisper's log-mel features, a window at a time. Without torch, transformers' own extractor loops in Python."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .audio import Recording
from .interfaces import Array

DYNAMIC_RANGE = 8  # in powers of ten, below the peak of the whole recording


class Spectrogram:
    """Every window depends on the recording's peak. So a long one is decoded twice, and never held whole."""

    def __init__(self, content: bytes, extractor: Any) -> None:
        self._content = content
        self._extractor = extractor
        self._size: int = extractor.nb_max_frames  # of a window
        self._recording = Recording(content, extractor.sampling_rate)
        self._peak = -np.inf
        self.frames = 0
        self.seconds = 0.0

    def measure(self) -> Iterator[None]:
        """Finds the length and the peak. It yields after each window, so that other requests get their turn."""
        self._first_window = levels = self._levels(0)
        while levels.size:
            self._peak = max(self._peak, levels.max())
            self.frames += levels.shape[1]
            if self.frames > self._size:
                yield
            levels = self._levels(self.frames)
        self.seconds = self._recording.decoded / self._extractor.sampling_rate
        self._recording = Recording(self._content, self._extractor.sampling_rate)

    def window(self, frame: int) -> Array:
        """Returns [bands, frames] from this frame on, which may not be less than that of the last call."""
        levels = self._levels(frame) if self.frames > self._size else self._first_window[:, frame:]
        scaled = (np.maximum(levels, self._peak - DYNAMIC_RANGE) + 4) / 4
        return np.pad(scaled.astype(np.float32), [(0, 0), (0, self._size - levels.shape[1])])

    def _levels(self, frame: int) -> Array:
        """Returns up to a window of frames. Each is centred on its sample, and the recording's ends are mirrored."""
        extractor = self._extractor
        hop, reach = extractor.hop_length, extractor.n_fft // 2
        start = max(frame * hop - reach, 0)
        samples = self._recording.between(start, (frame + self._size) * hop + reach)
        silence = max(extractor.n_samples - start - len(samples), 0)  # fills a short recording up to one window
        samples = np.pad(samples, (0, silence))
        count = min((start + len(samples)) // hop - frame, self._size)
        if count <= 0:
            return np.empty([0, 0], np.float32)
        mirrored = np.pad(samples, (max(reach - frame * hop, 0), reach), "reflect")
        slices = np.lib.stride_tricks.sliding_window_view(mirrored, extractor.n_fft)[::hop][:count]
        spectra = np.fft.rfft(slices * np.hanning(extractor.n_fft + 1)[:-1].astype(np.float32))
        power = (spectra.real**2 + spectra.imag**2).astype(np.float32)
        mel = power @ extractor.mel_filters.astype(np.float32)
        return np.asarray(np.log10(np.maximum(mel.T, 1e-10)))
