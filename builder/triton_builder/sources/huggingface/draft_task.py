"""Adds the task that fits a transformers model to its draft."""

from typing import Any

from triton_builder.sources.drafting.draft import Draft, Noted
from triton_builder.sources.huggingface import has_tokenizer, sentence_transformers
from triton_builder.sources.huggingface.processors import AUDIO_FEATURES, Processors

COMMENTS = {
    "embed": "a text in, its vector out",
    "rerank": "a query and a text in, their score out",
    "classify": "a text or a file in, its label and scores out",
    "transcribe": "a WAV or FLAC file in, its text out",
    "generate": "a prompt in, its continuation out",
}
CLASSIFIERS = (
    "ForSequenceClassification",
    "ForImageClassification",
    "ForImageClassificationWithTeacher",
    "ForAudioClassification",
)


def add_task(draft: Draft, kind: Any, config: Any, files: Processors, processor: str | None) -> None:
    if not (task := _fitting(kind, config, files)):
        return
    if lack := _lack(task, draft, kind.main_input_name, files):
        draft.notes.append(f"It gets tensor models and no task '{task}', since {lack}.")
        return
    keys = {"model": list(draft.models)[-1]} | ({"processor": processor} if processor else {})
    if task in draft.models:
        draft.tasks[f"{task}_task"] = Noted(keys | {"kind": task}, COMMENTS[task])
    else:
        draft.tasks[task] = Noted(keys, COMMENTS[task])


def _fitting(kind: Any, config: Any, files: Processors) -> str | None:
    takes_text = kind.main_input_name == "input_ids"
    if kind.__name__.endswith("ForCTC") or (kind.can_generate() and config.model_type == "whisper"):
        return "transcribe"
    if kind.can_generate():
        return "generate" if takes_text else None
    if "pooling" in sentence_transformers.pooling(files):
        return "embed"
    if not kind.__name__.endswith(CLASSIFIERS):
        return None
    is_cross_encoder = sentence_transformers.own_activation(files) or config.problem_type != "regression"
    if takes_text and config.num_labels == 1 and is_cross_encoder:
        return "rerank"
    return None if config.problem_type == "regression" else "classify"


def _lack(task: str, draft: Draft, main: str, files: Processors) -> str | None:
    if main == "input_ids" or task == "transcribe":
        is_letters = task == "transcribe" and "vocab.json" in files.files
        if not (has_tokenizer(files.files) or is_letters):
            return "it has no tokenizer.json"
    if main == "input_ids":
        return (
            None
            if hasattr(files.tokenizer, "backend_tokenizer")
            else "its tokenizer does not run on the tokenizers library"
        )
    if not files.has_processor:
        return "it has no preprocessor_config.json"
    if main == "pixel_values":
        return "its processor gives images of many sizes" if "height" in draft.dims else None
    extractor = type(files.audio).__name__
    return None if extractor in AUDIO_FEATURES else f"a task has no counterpart of its {extractor}"
