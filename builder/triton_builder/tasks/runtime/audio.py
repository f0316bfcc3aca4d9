"""Decodes audio files, and computes Whisper's features."""

import io

import numpy as np

from .interfaces import Array, BadRequest, Row
from .rows import file_in

MAX_SECONDS, MAX_BYTES = 3600, 2**30
BLOCK = 2**22  # values that are decoded or transformed at once


def decode_audio(row: Row, rate: int) -> Array:
    """Returns the samples of a row's file at this rate, as the mean of its channels."""
    import soundfile  # imported late, since the check of a text task imports this module too
    import soxr

    content = file_in(row, "audio", MAX_BYTES)
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            own_rate, blocks, left = file.samplerate, [], MAX_SECONDS * file.samplerate
            # The header of a file that was piped gives no true length, so it is read until it ends.
            while left >= 0 and len(block := file.read(BLOCK // file.channels, "float32", always_2d=True)):
                blocks.append(block.mean(1))
                left -= len(block)
    except soundfile.LibsndfileError as error:
        raise BadRequest(f"audio is not a whole WAV or FLAC file: {error.error_string}") from None
    if left < 0:
        raise BadRequest(f"audio is longer than the limit, {MAX_SECONDS} seconds")
    if not blocks:
        raise BadRequest("audio holds no samples")
    if not np.isfinite(samples := np.concatenate(blocks)).all():
        raise BadRequest("audio holds samples that are NaN or infinite")
    return samples if own_rate == rate else np.asarray(soxr.resample(samples, own_rate, rate))


def log_mel(samples: Array, filters: Array, hop: int) -> Array:
    """Returns [bands, frames]. `filters` are [frequencies, bands].

    Without torch, transformers' own extractor loops over the frames in Python.
    """
    size = 2 * (len(filters) - 1)
    window, step = np.hanning(size + 1)[:-1].astype(np.float32), BLOCK // size
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, size // 2, "reflect"), size)[::hop][:-1]
    spectra = (np.fft.rfft(frames[start : start + step] * window) for start in range(0, len(frames), step))
    mel = np.concatenate([(one.real**2 + one.imag**2).astype(np.float32) @ filters for one in spectra])
    levels = np.log10(np.maximum(mel.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)
