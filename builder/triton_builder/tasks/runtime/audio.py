"""Decodes audio files, and computes their spectral features."""

import io

import numpy as np

from .interfaces import Array, BadRequest
from .uploads import file_in

MOST_SECONDS, MOST_BYTES = 3600, 2**30
KALDI_WINDOW, KALDI_HOP, KALDI_EMPHASIS = 400, 160, 0.97
BLOCK = 2**22  # values that are decoded or transformed at once


def read_audio(content: bytes, rate: int) -> Array:
    """Returns a file's samples at this rate, as the mean of its channels."""
    import soundfile  # imported late, since the check of a text task imports this module too
    import soxr

    content = file_in("audio", content, MOST_BYTES)
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            own_rate, blocks, left = file.samplerate, [], MOST_SECONDS * file.samplerate
            # The header of a file that was piped gives no true length, so it is read until it ends.
            while left >= 0 and len(block := file.read(BLOCK // file.channels, "float32", always_2d=True)):
                blocks.append(block.mean(1))
                left -= len(block)
    except soundfile.LibsndfileError as error:
        raise BadRequest(f"audio is not a whole WAV or FLAC file: {error.error_string}") from None
    if left < 0:
        raise BadRequest(f"audio is longer than the limit, {MOST_SECONDS} seconds")
    if not blocks:
        raise BadRequest("audio holds no samples")
    if not np.isfinite(samples := np.concatenate(blocks)).all():
        raise BadRequest("audio holds samples that are NaN or infinite")
    return samples if own_rate == rate else np.asarray(soxr.resample(samples, own_rate, rate))


def log_mel(samples: Array, filters: Array, hop: int) -> Array:
    """Returns [bands, frames]. `filters` are [frequencies, bands]."""
    size = 2 * (len(filters) - 1)
    window, step = np.hanning(size + 1)[:-1].astype(np.float32), BLOCK // size
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, size // 2, "reflect"), size)[::hop][:-1]
    spectra = (np.fft.rfft(frames[start : start + step] * window) for start in range(0, len(frames), step))
    mel = np.concatenate([(one.real**2 + one.imag**2).astype(np.float32) @ filters for one in spectra])
    levels = np.log10(np.maximum(mel.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)


def filter_banks(samples: Array, filters: Array, count: int) -> Array:
    """Returns the first `count` frames as [frames, bands], with zeros after the audio's end."""
    if len(samples) < KALDI_WINDOW:
        raise BadRequest(f"audio has {len(samples)} samples, and this model takes at least {KALDI_WINDOW}")
    frames = np.lib.stride_tricks.sliding_window_view(samples, KALDI_WINDOW)[::KALDI_HOP][:count].astype(np.float64)
    frames -= frames.mean(1, keepdims=True)
    frames -= KALDI_EMPHASIS * np.concatenate([frames[:, :1], frames[:, :-1]], 1)
    power = np.abs(np.fft.rfft(frames * np.hanning(KALDI_WINDOW), 2 * (len(filters) - 1))) ** 2
    banks = np.log(np.maximum(power @ filters, np.finfo(np.float32).eps))
    return np.pad(banks.astype(np.float32), [(0, count - len(banks)), (0, 0)])
