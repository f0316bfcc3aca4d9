"""Compares the task `transcribe` with transformers' own processor and greedy decoding."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from triton_builder.core.cases import Array, Case, as_bytes
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import CheckError, InputError, at
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.tasks.local import LocalTask
from triton_builder.tasks.original import Original
from triton_builder.tasks.outcome import Compared, merged_case, require_same_text
from triton_builder.tasks.runtime.transcribe import Transcribe
from triton_builder.verification.compare import Mismatch, compare

SPEECH = Path(__file__).with_name("speech.flac")  # three sentences, spoken by espeak-ng
STEREO_RATE = 44_100
MERGED_ROWS = 3


def compare_transcripts(original: Original, local: LocalTask) -> Iterator[Compared]:
    speech, rate = soundfile.read(SPEECH, dtype="float32")
    window = original.feature_extractor.chunk_length * rate
    start = soxr.resample(speech[: len(speech) // 3], rate, STEREO_RATE)
    files = {
        "speech": SPEECH.read_bytes(),
        f"stereo at {STEREO_RATE} Hz": _file(np.stack([start, start / 2], 1), STEREO_RATE, "WAV"),
        "silence": _file(np.zeros(rate, np.float32), rate, "FLAC"),
    }
    short = [_compared(original, local, why, file, "") for why, file in files.items()]
    yield from short
    long = np.concatenate([speech, np.zeros(max(window - len(speech) * 3 // 2, 0), np.float32), speech])
    yield _compared(original, local, "audio longer than a window", _file(long, rate, "FLAC"), "en")
    for written in original.project.spec.tasks[original.name].examples:
        yield _compared(original, local, written, original.project.path(written).read_bytes(), "", is_private=True)
    if certain := [one.case for one in short if one.is_certain]:
        yield merged_case(local, list(itertools.islice(itertools.cycle(certain), MERGED_ROWS)))


def _compared(
    original: Original, local: LocalTask, why: str, file: bytes, language: str, *, is_private: bool = False
) -> Compared:
    assert isinstance(local.task, Transcribe)
    with at(why):
        outputs = local.answer(inputs := {"audio": as_bytes([[file]]), "language": as_bytes([[language]])})
        features = _features(original, file)
        try:
            errors = compare({"features": local.task.features(file)}, {"features": features}, DEFAULT_TOLERANCE["fp32"])
        except Mismatch as mismatch:
            raise CheckError(f"the task's features differ from those of transformers: {mismatch}") from None
        if is_certain := not any(local.ties):
            require_same_text(outputs["text"].item().decode(), _transcript(original, features, language))
    return Compared(Case({BATCH: 1}, inputs, outputs, why), is_certain, errors, is_private)


def _features(original: Original, file: bytes) -> Array:
    """transformers takes mono samples at its own rate, so they are mixed and resampled as librosa would."""
    extractor = original.feature_extractor
    with reported_as(InputError, "it cannot be read"):
        samples, rate = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)
    samples = (
        samples.mean(1)
        if rate == extractor.sampling_rate
        else soxr.resample(samples.mean(1), rate, extractor.sampling_rate)
    )
    padding = "longest" if len(samples) > extractor.n_samples else "max_length"
    made = extractor(samples, sampling_rate=extractor.sampling_rate, truncation=False, padding=padding)
    return np.asarray(made["input_features"][0], np.float32)


def _transcript(original: Original, features: Array, language: str) -> str:
    options: dict[str, object] = (
        {"language": language} if language and getattr(original.generation, "lang_to_id", None) else {}
    )
    if features.shape[1] > original.feature_extractor.nb_max_frames:
        options["return_timestamps"] = True
    with reported_as(CheckError, "transformers' generate fails"):
        (tokens,) = original.greedy(original.tensor(features[None]), **options)
    return str(original.tokenizer.decode(tokens, skip_special_tokens=True)).strip()


def _file(samples: Array, rate: int, container: str) -> bytes:
    soundfile.write(file := io.BytesIO(), samples, rate, format=container, subtype="PCM_16")
    return file.getvalue()
