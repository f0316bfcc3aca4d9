"""Compares Whisper's task `transcribe` with transformers' own processor and greedy decoding."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from triton_builder.core.cases import Array, Case, as_bytes
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import CheckError, InputError, at
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.tasks import samples
from triton_builder.tasks.local_decoding import LocalTask
from triton_builder.tasks.original import Original
from triton_builder.tasks.outcome import Compared, merged_case, require_same_texts, up_to_tie
from triton_builder.tasks.runtime.transcribe import Transcribe
from triton_builder.verification.judging import Mismatch, Standard, compare

MERGED_ROWS = 3


def compare_transcripts(original: Original, local: LocalTask) -> Iterator[Compared]:
    speech, rate = samples.speech()
    window = original.processors.audio.chunk_length * rate
    files = {
        "speech": samples.SPEECH.read_bytes(),
        f"stereo at {samples.STEREO_RATE} Hz": samples.stereo_file(speech[: len(speech) // 3], rate),
        "silence": samples.audio_file(np.zeros(rate, np.float32), rate),
    }
    short = [_compared(original, local, why, file, "") for why, file in files.items()]
    yield from (dataclasses.replace(one, is_usual=one.case.why != "silence") for one in short)
    long = np.concatenate([speech, np.zeros(max(window - len(speech) * 3 // 2, 0), np.float32), speech])
    yield _compared(original, local, "audio longer than a window", samples.audio_file(long, rate), "en")
    for written in original.task.examples:
        yield _compared(original, local, written, original.project.path(written).read_bytes(), "", is_private=True)
    if certain := [one.case for one in short if not one.proves_nothing]:
        yield merged_case(local, list(itertools.islice(itertools.cycle(certain), MERGED_ROWS)))


def _compared(
    original: Original, local: LocalTask, why: str, file: bytes, language: str, *, is_private: bool = False
) -> Compared:
    assert isinstance(local.task, Transcribe)
    with at(why):
        inputs = {"audio": as_bytes([[file]]), "language": as_bytes([[language]])}
        outputs, features = local.answer(inputs), _features(original, file)
        try:
            own = {"features": local.task.features(file)}
            errors = compare(own, {"features": features}, Standard(DEFAULT_TOLERANCE["fp32"]))
        except Mismatch as mismatch:
            raise CheckError(f"the task's features differ from those of transformers: {mismatch}") from None
        theirs = {"text": as_bytes([[_transcript(original, features, language)]])}
        text = outputs["text"].item().decode()
        in_fp32 = _text_before(original, local, [choice.is_tie_in_fp32 for choice in local.choices])
        require_same_texts(theirs, {"text": as_bytes([[up_to_tie(text, in_fp32)]])}, whose="transformers'")
    on_a_server = _text_before(original, local, [choice.is_tie for choice in local.choices])
    expected = {"text": as_bytes([[up_to_tie(text, on_a_server)]])}
    return Compared(Case({BATCH: 1}, inputs, expected, why), errors, is_private=is_private)


def _text_before(original: Original, local: LocalTask, ties: list[bool]) -> str | None:
    """Returns the text that the last request had settled before its first tie. None if it had no tie."""
    if not any(ties):
        return None
    vocabulary = local.choices[-1].options  # a language is chosen among fewer
    tokens = [choice.index for choice in local.choices[: ties.index(True)] if choice.options == vocabulary]
    first_timestamp = local.task.settings["speech"]["no_timestamps"] + 1
    is_time = [token >= first_timestamp for token in tokens]
    if any(is_time):  # a phrase that two timestamps have not closed may be decoded again in the next window
        closings = [index for index, pair in enumerate(itertools.pairwise(is_time)) if all(pair)]
        tokens = [token for token in tokens[: max(closings, default=0)] if token < first_timestamp]
    return str(original.tokenizer.decode(tokens, skip_special_tokens=True)).strip()


def _features(original: Original, file: bytes) -> Array:
    extractor = original.processors.audio
    with reported_as(InputError, "it cannot be read"):
        mono = samples.mono_samples(file, extractor.sampling_rate)
    padding = "longest" if len(mono) > extractor.n_samples else "max_length"
    made = extractor(mono, sampling_rate=extractor.sampling_rate, truncation=False, padding=padding)
    return np.asarray(made["input_features"][0], np.float32)


def _transcript(original: Original, features: Array, language: str) -> str:
    options: dict[str, object] = (
        {"language": language} if language and getattr(original.generation, "lang_to_id", None) else {}
    )
    if features.shape[1] > original.processors.audio.nb_max_frames:
        options["return_timestamps"] = True
    with reported_as(CheckError, "transformers' generate fails"):
        (tokens,) = original.greedy(original.tensor(features[None]), **options)
    return str(original.tokenizer.decode(tokens, skip_special_tokens=True)).strip()
