"""The memory that the costliest requests within the limits take, in the API and Triton together."""

import base64
import io
import sys
from collections.abc import Callable

import numpy as np
import PIL.Image
import requests
import soundfile

import triton_builder
from common import MINILM, judge, parse_options, sampling_memory, workspace
from triton_builder.tasks.runtime.read_image import MAX_PIXELS
from triton_builder.tasks.runtime.rows import MAX_IMAGE_REQUEST_BYTES, MAX_REQUEST_BYTES, MAX_TEXT_BYTES
from triton_builder.tasks.samples import STORY

MOST_MB = 500
ROOM = MAX_REQUEST_BYTES - 2**16


def longest_texts() -> dict[str, object]:
    """One emoji makes Python keep four bytes for every character."""
    text = "🌍" + STORY * (MAX_TEXT_BYTES // len(STORY) - 1)
    return {"json": {"inputs": [text] * (ROOM // MAX_TEXT_BYTES)}}


def image_file() -> bytes:
    """Turned by its EXIF and with an alpha channel, since each makes a copy."""
    exif = PIL.Image.Exif()
    exif[274] = 6
    PIL.Image.new("RGBA", (6250, MAX_PIXELS // 6250), "teal").save(file := io.BytesIO(), "PNG", exif=exif)
    return file.getvalue()


def most_pixels() -> dict[str, object]:
    return {"json": {"inputs": [base64.b64encode(image_file()).decode()] * 4}}


def largest_image() -> dict[str, object]:
    padded = image_file().ljust(MAX_IMAGE_REQUEST_BYTES * 3 // 4 - 100, b"\0")
    return {"json": {"inputs": base64.b64encode(padded).decode()}}


def silence(seconds: float, rate: int, channels: int, container: str) -> dict[str, object]:
    with soundfile.SoundFile(file := io.BytesIO(), "w", rate, channels, "PCM_16", format=container) as sound:
        for _ in range(int(seconds)):
            sound.write(np.zeros([rate, channels], np.int16))
    return {"data": file.getvalue()}


REQUESTS: dict[tuple[str, str], dict[str, Callable[[], dict[str, object]]]] = {
    (MINILM, "embed"): {"31 texts of 1 MiB": longest_texts},
    ("microsoft/resnet-50", "classify"): {
        "four images of 25 megapixels": most_pixels,
        "one such image in 16 MiB": largest_image,
    },
    ("openai/whisper-tiny", "transcribe"): {
        "an hour of stereo FLAC": lambda: silence(3600, 48_000, 2, "FLAC"),
        "32 MiB of WAV": lambda: silence(ROOM / 192_000, 48_000, 2, "WAV"),
    },
}


def main() -> None:
    options = parse_options(__doc__)
    held = []
    with workspace() as folder:
        for (model, task), kinds in REQUESTS.items():
            spec = triton_builder.init(model, folder / f"{task}.yaml").spec
            built = triton_builder.build(spec, repository=folder / task, target=options.target, server="none")
            for what, make in kinds.items():
                body = make()
                with triton_builder.serve(built.repository) as server, sampling_memory(every=0.01) as samples:
                    requests.post(f"http://{server.api_url}/models/{task}", **body, timeout=3600).raise_for_status()
                held.append(judge(f"{task}, {what}", [(max(samples) - samples[0]) / 1e6], [MOST_MB], "MB", 0, 1))
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
