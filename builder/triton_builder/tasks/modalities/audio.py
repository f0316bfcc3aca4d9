"""Audio, as a waveform or as the features of Whisper or of the Audio Spectrogram Transformer."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.audio_utils import mel_filter_bank

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import InputError
from triton_builder.sources.huggingface.processors import AUDIO_FEATURES
from triton_builder.tasks import samples
from triton_builder.tasks.modalities.base import Modality, Row
from triton_builder.tasks.original import Original
from triton_builder.tasks.runtime.interfaces import FILTERS

MARGIN_SHARE = 6  # a sixth at each end of a window is only context, as in transformers' pipeline
KALDI_FREQUENCIES, KALDI_LOWEST = 257, 20


class Audio(Modality):
    def __init__(self, original: Original) -> None:
        super().__init__(original)
        self._extractor = original.processors.audio
        if (form := AUDIO_FEATURES.get(kind := type(self._extractor).__name__)) is None:
            raise InputError(f"a task has no counterpart of its {kind}", "Remove the task, and send the features.")
        self._form, self._rate = form, self._extractor.sampling_rate
        self.features = (self._extractor.model_input_names[0], *(["attention_mask"] if form == "waveform" else []))
        self._fewest, _, self._most, step = self.lengths if form == "waveform" else [0, 0, 10**9, 1]
        if step > 1:
            raise InputError("audio has any number of samples, so the dim of its length takes no step")
        config = original.processors.read("config.json")
        self.convolutions = list(zip(config.get("conv_kernel", ()), config.get("conv_stride", ()), strict=True))
        is_long = self._kind == "transcribe" and original.model is not None and self.convolutions
        self._frame = original.model.config.inputs_to_logits_ratio if is_long else 0
        if form == "waveform" and (self.convolutions or self._kind != "transcribe"):
            self.padding_sides, self.padding_values = ("right",), {"input_values": self._extractor.padding_value}

    def write(self, folder: Path) -> dict[str, Any]:
        extractor, settings = self._extractor, {"features": self._form, "rate": self._rate}
        if self._form == "waveform":
            margin = self._frame and round(self._most // self._frame / MARGIN_SHARE) * self._frame
            sizes = {"fewest": self._fewest, "most": self._most, "frame": self._frame, "margin": margin}
            return settings | sizes | {"normalize": extractor.do_normalize}
        if self._form == "log_mel":
            np.save(folder / FILTERS, extractor.mel_filters.astype(np.float32))
            return settings | {"most": extractor.n_samples, "hop": extractor.hop_length}
        bands = KALDI_FREQUENCIES, extractor.num_mel_bins, KALDI_LOWEST, self._rate // 2, self._rate
        np.save(folder / FILTERS, mel_filter_bank(*bands, mel_scale="kaldi", triangularize_in_mel_space=True))
        mean, deviation = (extractor.mean, 2 * extractor.std) if extractor.do_normalize else (0, 1)
        return settings | {"frames": extractor.max_length, "mean": mean, "deviation": deviation}

    def samples(self) -> tuple[dict[str, Row], dict[str, Row]]:
        speech, rate = samples.speech()
        fewest, most = (count * rate / self._rate for count in (self._fewest, self._most))

        def start(seconds: float) -> Any:
            return np.resize(speech, int(np.clip(seconds * rate, fewest + 2, most - 2)))

        usual = {f"{seconds} s of speech": samples.audio_file(start(seconds), rate) for seconds in (4, 2, 7)}
        unusual = {
            f"stereo at {samples.STEREO_RATE} Hz": samples.stereo_file(start(3), rate),
            "silence": samples.audio_file(0 * start(1), rate),
            "a moment": samples.audio_file(start(0.1), rate, "WAV"),
        }
        if self._frame:
            unusual["audio longer than a window"] = samples.audio_file(np.resize(speech, int(1.1 * most)), rate)
        rows = [{why: {"audio": file} for why, file in files.items()} for files in (usual, unusual)]
        return rows[0], rows[1]

    def expected(self, row: Row) -> Arrays | None:
        if len(mono := samples.mono_samples(row["audio"], self._rate)) > self._most:
            return None
        made = self._extractor(
            mono, sampling_rate=self._rate, return_tensors="np", return_attention_mask=self._form == "waveform"
        )
        return {name: np.asarray(made[name]) for name in self.features}

    def long_transcript(self, row: Row) -> str:
        """Returns what transformers' pipeline makes of audio that is longer than a window."""
        original = self._original
        parts = {
            "tokenizer": original.tokenizer,
            "feature_extractor": self._extractor,
            "device": original.reference.device,
        }
        pipeline = transformers.pipeline("automatic-speech-recognition", original.model, **parts)
        seconds = (self._most - self._most % self._frame) / self._rate
        return str(pipeline(samples.mono_samples(row["audio"], self._rate), chunk_length_s=seconds)["text"])
