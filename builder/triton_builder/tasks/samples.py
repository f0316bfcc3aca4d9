"""The texts, images and audio files that every task is checked on, by what each is meant to show."""

import io
import itertools
from pathlib import Path

import numpy as np

from triton_builder.core.cases import Array
from triton_builder.tasks.runtime.audio import blocks_of

SPEECH = Path(__file__).with_name("speech.flac")  # three sentences, spoken by espeak-ng
STEREO_RATE = 44_100
STORY = (
    "The keeper climbed the tower at dusk, lit the lamp and counted the ships before the fog came in. "
    "It was a dull job, but he loved the view, and nobody in the town below had ever slept as well as he did."
)
WORDS = STORY.split()
EXIF_ORIENTATION, TURNED_LEFT = 274, 6


def usual_texts() -> dict[str, str]:
    return {
        f"{count} words": " ".join(WORDS[-count:] if count % 2 else WORDS[:count])
        for count in (19, 4, 30, 9, 40, 14, 35, 25)
    }


def unusual_texts(most_tokens: int) -> dict[str, str]:
    return {
        "an empty text": "",
        "white space": " \t\n  two  spaces \r\n",
        "other scripts": "Grüße aus Köln, 東京, Київ, القاهرة and e\u0301",
        "emoji and control characters": "🌍 👩\u200d👩\u200d👧 \x00\x07\ufeff",
        "special tokens as text": "[SEP] </s> <pad> [PAD] [MASK]",
        "a text past the model's length": " ".join(WORDS * (most_tokens // len(WORDS) + 1)),
    }


def usual_images() -> dict[str, bytes]:
    return {
        f"a JPEG of {width} x {height}": _image(width, height, "RGB", "JPEG")
        for width, height in ((640, 480), (375, 500), (500, 333))
    }


def unusual_images() -> dict[str, bytes]:
    return {
        "a grey image": _image(301, 203, "L", "JPEG"),
        "an image with a palette": _image(200, 200, "P", "GIF"),
        "an RGBA image": _image(97, 150, "RGBA", "PNG"),
        "a CMYK image": _image(320, 241, "CMYK", "JPEG"),
        "an image that its EXIF rotates": _image(320, 240, "RGB", "JPEG", TURNED_LEFT),
        "a strip": _image(900, 30, "RGB", "WEBP"),
        "one pixel": _image(1, 1, "RGB", "BMP"),
    }


def _image(width: int, height: int, mode: str, container: str, orientation: int | None = None) -> bytes:
    """Noise at several scales, as a photograph has."""
    from PIL import Image

    generator = np.random.default_rng([width, height])
    layers = [
        np.asarray(Image.fromarray(generator.integers(0, 256, [cells, cells, 3], np.uint8)).resize((width, height)))
        for cells in (2, 7, 50)
    ]
    image = Image.fromarray(np.average(layers, 0, [3, 2, 1]).astype(np.uint8)).convert(mode)
    if mode == "RGBA":
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    exif = image.getexif()
    exif.update({EXIF_ORIENTATION: orientation} if orientation else {})
    image.save(file := io.BytesIO(), container, exif=exif)
    return file.getvalue()


def speech() -> tuple[Array, int]:
    """Returns the samples and their rate."""
    import soundfile

    samples, rate = soundfile.read(SPEECH, dtype="float32")
    return samples, rate


def audio_file(samples: Array, rate: int, container: str = "FLAC") -> bytes:
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, rate, format=container, subtype="PCM_16")
    return file.getvalue()


def stereo_file(samples: Array, rate: int) -> bytes:
    import soxr

    left = soxr.resample(samples, rate, STEREO_RATE)
    return audio_file(np.stack([left, left / 2], 1), STEREO_RATE, "WAV")


def mono_samples(file: bytes, rate: int) -> Array:
    """transformers takes mono samples at its own rate, so they are mixed and resampled as librosa would."""
    import soxr

    parts = []
    for own_rate, blocks in itertools.groupby(blocks_of(file), key=lambda block: block[1]):
        samples = np.concatenate([channels.mean(0) for channels, _ in blocks])
        parts.append(samples if own_rate == rate else soxr.resample(samples, own_rate, rate))
    return np.concatenate(parts)
