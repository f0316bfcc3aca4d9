"""For each unary task: its settings, from the model's own files, and its right answer, in PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from triton_builder.core.cases import Array, Arrays, as_bytes
from triton_builder.core.errors import InputError
from triton_builder.sources.huggingface import sentence_transformers
from triton_builder.sources.huggingface.encoder import POOLINGS
from triton_builder.sources.labels import labels_of
from triton_builder.tasks.original import Original
from triton_builder.tasks.runtime.ctc import TranscribeCtc
from triton_builder.tasks.runtime.heads import Classify, Embed, Rerank
from triton_builder.tasks.runtime.unary import UnaryTask

TASKS: dict[str, type[UnaryTask]] = {
    "embed": Embed,
    "rerank": Rerank,
    "classify": Classify,
    "transcribe": TranscribeCtc,
}
RANKS = {"embed": (2, 3), "rerank": (1, 2), "classify": (1, 2), "transcribe": (3,)}
ACTIVATIONS = {"softmax": lambda logits: logits.softmax(-1), "sigmoid": torch.sigmoid, "none": lambda logits: logits}


def head_settings(original: Original, kind: str, output: str, shape: Sequence[int]) -> dict[str, Any]:
    """`shape` is that of the model's output for one row."""
    files, width = original.processors, shape[-1]
    if len(shape) not in RANKS[kind] or (kind == "rerank" and width != 1):
        raise InputError(
            f"{kind} cannot use '{output}' of {original.task.model}, which has the shape {list(shape)} for one row",
            "Name another output with the task's 'output'.",
        )
    if kind == "embed":
        own = sentence_transformers.pooling(files) if len(shape) == 3 else {}
        return {"pooling": "mean", "normalize": False} | own
    if kind == "transcribe":
        return _letters(original.tokenizer, width)
    if kind == "rerank":
        return {"activation": original.task.activation or sentence_transformers.activation(files)}
    config = original.model.config.to_dict() if original.model else files.read("config.json")
    is_independent = width == 1 or config.get("problem_type") == "multi_label_classification"
    given = labels_of(original.project, original.task.model, original.model).get(output)
    named = {int(index): label for index, label in (config.get("id2label") or {}).items()}
    labels = given or [str(named.get(index, index) if len(named) == width else index) for index in range(width)]
    return {"activation": original.task.activation or ("sigmoid" if is_independent else "softmax"), "labels": labels}


def _letters(tokenizer: Any, count: int) -> dict[str, Any]:
    if not hasattr(tokenizer, "word_delimiter_token"):
        raise InputError(f"its {type(tokenizer).__name__} is not a CTC tokenizer of letters")
    spelt = {tokenizer.pad_token: "", tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char}
    letters = [spelt.get(token, token) for token in tokenizer.convert_ids_to_tokens(list(range(count)))]
    return {
        "letters": [letter.lower() for letter in letters] if tokenizer.do_lower_case else letters,
        "cleans_up": bool(tokenizer.clean_up_tokenization_spaces),
    }


def expected_answer(original: Original, kind: str, settings: dict[str, Any], output: Array, features: Arrays) -> Arrays:
    """Returns the task's outputs for one row, from the model's. A label that a tie decides is left out."""
    values = torch.tensor(output).float()
    if kind == "transcribe":
        return {"text": as_bytes([original.tokenizer.batch_decode(values.argmax(-1))])}
    if kind == "embed":
        if values.dim() == 3:
            values = POOLINGS[settings["pooling"]](values, torch.tensor(features["attention_mask"][..., None]).float())
        return {"embedding": (torch.nn.functional.normalize(values) if settings["normalize"] else values).numpy()}
    scores = ACTIVATIONS[settings["activation"]](values := values.reshape(1, -1)).numpy()
    if kind == "rerank":
        return {"score": scores}
    label = {"label": as_bytes([[settings["labels"][values.argmax()]]])}
    return {"scores": scores} | ({} if ties(values.numpy(), original.project.tolerance(original.name)).any() else label)


def ties(logits: Array, tolerance: float) -> Array:
    """Returns, for each row, whether an error within the tolerance could swap its two highest logits."""
    best = np.sort(logits, -1)[:, -2:]
    return np.asarray((np.diff(best) <= 2 * tolerance * np.sqrt(np.mean(logits**2))).any(-1))
