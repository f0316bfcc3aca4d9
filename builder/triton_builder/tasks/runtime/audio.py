"""Decodes audio files with FFmpeg's libraries, a block at a time."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .interfaces import Array, BadRequest

MAX_SECONDS = 3600
MIN_RATE, MAX_RATE = 1000, 384_000
# FFmpeg's names. Its others include playlists, which would open the files and URLs that they name.
CONTAINERS = "wav,w64,flac,mp3,aac,ogg,mov,matroska,aiff,caf,au,amr,asf,mpeg"
FORMATS = "WAV, FLAC, MP3, M4A, Ogg or WebM"
# Bare frames: such a file has no true length, and may have tags between its frames, as where two were joined.
BARE_STREAMS = ("mp3", "aac")


class Recording:
    """A file's samples at one rate, as the mean of its channels. Only the part that was last asked for is kept."""

    def __init__(self, content: bytes, rate: int) -> None:
        self._blocks = _resampled(blocks_of(content), rate)
        self._rate = rate
        self._kept: Array = np.empty(0, np.float32)
        self.decoded = 0  # samples so far; the kept ones are the last of them

    def between(self, start: int, end: int) -> Array:
        """Returns fewer samples where the recording ends. `start` may not be less than that of the last call."""
        first = self.decoded - len(self._kept)
        blocks = [self._kept]
        while self.decoded < end and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            self.decoded += len(block)
        _require_within_limit(self.decoded / self._rate)
        if not self.decoded:
            raise BadRequest("audio holds no samples")
        self._kept = np.concatenate(blocks)[start - first :]
        if not np.isfinite(self._kept).all():
            raise BadRequest("audio holds samples that are NaN or infinite")
        return self._kept[: end - start]


def blocks_of(content: bytes) -> Iterator[tuple[Array, int]]:
    """Yields the first audio stream as [channels, samples] from -1 to 1, with its rate. Both may change on the way."""
    import av  # imported late, since the check of a text task imports this module too

    try:
        # max_pixels keeps FFmpeg from decoding a video or a cover picture to learn its size.
        options = {"format_whitelist": CONTAINERS, "max_pixels": "1"}
        file = av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise BadRequest(f"audio is not a whole file in a known format, such as {FORMATS}") from None
    with file:
        if not file.streams.audio:
            raise BadRequest("audio is a file with no sound track")
        stream = file.streams.audio[0]
        is_bare = file.format.name in BARE_STREAMS
        if file.duration and not is_bare:
            _require_within_limit(int(file.duration / av.time_base))
        try:
            for packet in file.demux(stream):
                for frame in _decoded(packet, skips_junk=is_bare):
                    yield _as_floats(frame), frame.sample_rate
        except (av.FFmpegError, OSError, ValueError) as error:
            raise BadRequest(f"audio is damaged or cut short: {getattr(error, 'strerror', error)}") from None


def _decoded(packet: Any, *, skips_junk: bool) -> list[Any]:
    import av

    try:
        return list(packet.decode())
    except av.InvalidDataError:
        if skips_junk:
            return []
        raise


def _as_floats(frame: Any) -> Array:
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    if values.dtype.kind == "f":
        return np.asarray(values, np.float32)
    full_scale = 2 ** (frame.format.bits - 1)
    silence = full_scale if values.dtype.kind == "u" else 0
    return np.asarray((values.astype(np.float32, order="C") - silence) / np.float32(full_scale))


def _resampled(blocks: Iterator[tuple[Array, int]], rate: int) -> Iterator[Array]:
    """Mixes and resamples as librosa does, which is how transformers' models usually get their audio."""
    import soxr

    for own_rate, run in itertools.groupby(blocks, key=lambda block: block[1]):
        if not MIN_RATE <= own_rate <= MAX_RATE:
            raise BadRequest(f"audio has a rate of {own_rate} Hz, and the limits are {MIN_RATE} and {MAX_RATE}")
        mono = (channels.mean(0) for channels, _ in run)
        if own_rate == rate:
            yield from mono
        else:
            resampler = soxr.ResampleStream(own_rate, rate, 1)
            yield from map(resampler.resample_chunk, mono)
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _require_within_limit(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise BadRequest(f"audio is longer than the limit, {MAX_SECONDS} seconds")
