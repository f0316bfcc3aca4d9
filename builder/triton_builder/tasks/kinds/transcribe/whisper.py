"""`transcribe` for Whisper."""

import itertools
import json
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from triton_builder.core.errors import InputError
from triton_builder.tasks import samples
from triton_builder.tasks.folder import save_processor
from triton_builder.tasks.kinds.transcribe.decoded import TranscriptBuilder
from triton_builder.tasks.media.base import Samples
from triton_builder.tasks.runtime.folder import save_settings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.whisper import Whisper, WhisperSettings
from triton_builder.tasks.runtime.whisper_tokens import WhisperTokens
from triton_builder.tasks.tensors import columns, contract_of

THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")
OWN_KEYS = ("language", "task", "return_timestamps", "condition_on_prev_tokens", *THRESHOLDS)
PROMPT = "Ships"


class WhisperBuilder(TranscriptBuilder):
    runtime = Whisper
    generation_keys = OWN_KEYS
    contract = contract_of(
        [
            *columns("string", "audio"),
            *columns("string", "language", "task", "prompt", optional=True),
            *columns("bool", "timestamps", optional=True),
        ],
        [
            *columns("string", "text"),
            *columns("string", "segments", holds_json=True),
            *columns("string", "language", optional=True),
            *columns("float32", "duration", optional=True),
        ],
    )

    def write(self) -> None:
        config, model = self.config, self.reference.model.config
        # Whisper's `generate` takes its temperatures as an argument, and never samples by the config.
        temperatures = config.temperature if isinstance(config.temperature, list | tuple) else [0.0]
        config.temperature = config.do_sample = None
        own = {key: value for key in OWN_KEYS if (value := getattr(config, key, None)) is not None}
        if "no_speech_threshold" in own and "logprob_threshold" not in own:
            raise InputError(
                "its generation config has no_speech_threshold, which needs a logprob_threshold",
                "Give the task generation: {logprob_threshold: -1.0}, which is Whisper's usual one.",
            )
        self._settings = WhisperSettings(
            model.max_target_positions, model.vocab_size, temperature=list(temperatures), **own
        )
        self._tokens = self._special_tokens()
        save_settings(self.folder, self._settings, self._tokens)
        save_processor(self.reference.files.audio, self.folder)

    def samples(self) -> tuple[Samples, Samples]:
        speech, rate = samples.speech()
        start = {"audio": samples.audio_file(speech[: len(speech) // 3], rate)}
        window = self.reference.files.audio.chunk_length * rate
        long = np.concatenate([speech, np.zeros(max(window - len(speech) * 3 // 2, 0), np.float32), speech])
        usual = {
            "speech": {"audio": samples.SPEECH.read_bytes()},
            f"stereo at {samples.STEREO_RATE} Hz": {"audio": samples.stereo_file(speech[: len(speech) // 3], rate)},
        }
        unusual: Samples = {
            "silence": {"audio": samples.audio_file(np.zeros(rate, np.float32), rate)},
            "segments of audio longer than a window": {
                "audio": samples.audio_file(long, rate),
                "language": "en",
                "timestamps": True,
            },
            "a prompt": start | {"prompt": PROMPT},
        }
        if "translate" in self._tokens.tasks:
            unusual["a translation"] = start | {"task": "translate"}
        return usual, unusual

    def pipeline_options(self, row: Row, sound: Any) -> dict[str, Any]:
        options: dict[str, Any] = {"temperature": tuple(self._settings.temperature)}
        options |= {key: getattr(self._settings, key) for key in THRESHOLDS}  # from the config alone, they fail
        if self._tokens.languages:
            options |= {key: row[key] for key in ("language", "task") if key in row}
        if "prompt" in row:
            ids = self.tokenizer.get_prompt_ids(row["prompt"], return_tensors="pt")
            options["prompt_ids"] = ids.to(self.reference.device)
        is_long = len(sound) > self.reference.files.audio.n_samples
        return {"generate_kwargs": options} | ({"return_timestamps": True} if is_long or "timestamps" in row else {})

    def as_answer(self, result: dict[str, Any], row: Row) -> Row:
        segments = {"segments": json.dumps(result["chunks"])} if "timestamps" in row else {}
        return super().as_answer(result, row) | segments

    def settled_tokens(self, tokens: list[int]) -> list[int]:
        if any(getattr(self._settings, key) is not None for key in THRESHOLDS):  # a whole window may be dropped
            return []
        is_time = [self._tokens.is_time(token) for token in tokens]
        if not any(is_time):
            return tokens
        # A phrase that two timestamps have not closed may be decoded again in the next window.
        closings = [index for index, pair in enumerate(itertools.pairwise(is_time)) if all(pair)]
        return [token for token in tokens[: max(closings, default=0)] if not self._tokens.is_time(token)]

    def _special_tokens(self) -> WhisperTokens:
        config = self.config.to_dict()
        if config.get("no_timestamps_token_id") is None:
            raise InputError(
                "its generation_config.json is missing, or lacks Whisper's tokens",
                "Copy that file from the model that it was trained from.",
            )
        languages = {key.strip("<|>"): token for key, token in (config.get("lang_to_id") or {}).items()}
        forced = config.get("forced_decoder_ids") or getattr(self.reference.model.config, "forced_decoder_ids", None)
        suppressed = config.get("suppress_tokens") or [None, None]
        return WhisperTokens(
            start=config["decoder_start_token_id"],
            end=int(np.ravel(config["eos_token_id"])[0]),
            previous=config.get("prev_sot_token_id") or suppressed[-2],
            no_timestamps=config["no_timestamps_token_id"],
            languages=languages,
            language_names=dict(TO_LANGUAGE_CODE),
            tasks=(config.get("task_to_id") or {}) if languages else {},
            forced=[token for _, token in forced or ()],
            latest_start=config.get("max_initial_timestamp_index"),
        )
