"""`transcribe`. Its reference is transformers' pipeline for speech recognition."""

from pathlib import Path

from triton_builder.sources.huggingface.draft import DraftedModel
from triton_builder.sources.huggingface.model import generates
from triton_builder.tasks.builder import TaskBuilder
from triton_builder.tasks.kinds.transcribe.ctc import CtcBuilder
from triton_builder.tasks.kinds.transcribe.speech_to_text import SpeechToTextBuilder
from triton_builder.tasks.kinds.transcribe.whisper import WhisperBuilder
from triton_builder.tasks.reference import LibraryReference


def model_for(drafted: DraftedModel) -> str | None:
    takes_speech = drafted.kind.main_input_name in ("input_values", "input_features", "inputs")
    decodes = generates(drafted.kind) and drafted.config.is_encoder_decoder
    return drafted.last if drafted.is_a("ForCTC") or (takes_speech and decodes) else None


def make_builder(reference: LibraryReference, folder: Path) -> TaskBuilder:
    if not reference.project.decodes(reference.name):
        return CtcBuilder(reference, folder)
    if reference.model.config.model_type == "whisper":
        return WhisperBuilder(reference, folder)
    return SpeechToTextBuilder(reference, folder)
