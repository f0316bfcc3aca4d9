"""Reads WAV files. speech.wav is espeak-ng saying "Good morning. How are you today?"."""

import wave
from pathlib import Path

import numpy as np

RATE, MOST_SECONDS = 16_000, 30


def read_wav(path: str) -> np.ndarray:
    """Mono samples at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise wave.Error("expected 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        length = round(len(frames) * RATE / file.getframerate())
    if not 0 < length <= MOST_SECONDS * RATE:
        raise wave.Error(f"expected up to {MOST_SECONDS} s of sound, got {length / RATE:.0f} s")
    # Resampling by cutting the spectrum does not alias.
    samples = np.fft.irfft(np.fft.rfft(frames.mean(axis=1) / 2**15), length) * length / len(frames)
    return samples.astype(np.float32)


def examples(samples: int) -> dict[str, np.ndarray]:
    """Real speech, cut or padded: on noise, Whisper's choice of words is a coin toss."""
    speech = read_wav(str(Path(__file__).with_name("speech.wav")))
    return {"audio": np.pad(speech, (0, samples))[:samples]}
