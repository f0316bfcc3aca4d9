"""`transcribe` for an encoder-decoder other than Whisper."""

from typing import Any

from triton_builder.core.errors import InputError
from triton_builder.tasks.kinds.transcribe.decoded import TranscriptBuilder
from triton_builder.tasks.media.audio import Audio
from triton_builder.tasks.media.base import Samples
from triton_builder.tasks.runtime.folder import save_settings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.speech_to_text import EncoderSettings, SpeechToText
from triton_builder.tasks.tensors import columns, contract_of

PIPELINE_TOKENS = 256  # where the generation config sets no length


class SpeechToTextBuilder(TranscriptBuilder):
    runtime = SpeechToText
    contract = contract_of(
        columns("string", "audio"), [*columns("string", "text"), *columns("float32", "duration", optional=True)]
    )

    def write(self) -> None:
        if self.decoder.takes_mask:
            raise InputError(
                f"{self.reference.task.model} takes a mask of the audio, which is longer than what the encoder gives",
                "Remove that model's input attention_mask. Each recording is encoded alone, so it needs none.",
            )
        if not (self.config.max_length or self.config.max_new_tokens):
            self.config.max_new_tokens = PIPELINE_TOKENS
        self._audio = Audio(self.reference, self.encoder)
        self._audio.write(self.folder)
        save_settings(self.folder, EncoderSettings(self._audio.wiring, self._audio.dtypes))

    def samples(self) -> tuple[Samples, Samples]:
        audio, reader = self._audio, self.local.served.reader  # type: ignore[attr-defined]
        usual = audio.fitting(audio.usual_samples(), reader)
        return usual or audio.usual_samples(), audio.fitting(audio.unusual_samples(), reader)

    def pipeline_options(self, row: Row, sound: Any) -> dict[str, Any]:
        new_tokens = self.generation.new_tokens_after(1, self.limits.context)
        return {"generate_kwargs": {"max_new_tokens": new_tokens, "do_sample": False}}
