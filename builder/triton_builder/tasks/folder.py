"""Saves transformers' own tokenizer or processor into a task's folder, where the server loads it without torch."""

from pathlib import Path
from typing import Any

from triton_builder.core.errors import InputError
from triton_builder.tasks.runtime.folder import PROCESSOR, REPLACED_EXTRACTOR, TOKENIZER

SEND_TENSORS = "Clients can still send tensors to the model itself, or a Python model of your own can prepare them."


def require_fast(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"its {type(tokenizer).__name__} does not run on the tokenizers library", SEND_TENSORS)


def require_torch_free(processor: Any) -> None:
    if type(processor).__name__ == REPLACED_EXTRACTOR:
        return
    backends = {backend for kind in type(processor).__mro__ for backend in vars(kind).get("__backends", ())}
    if needed := sorted(backend for backend in backends if str(backend).startswith("torch")):
        raise InputError(f"its {type(processor).__name__} needs {needed[0]}, and a task runs without", SEND_TENSORS)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    # Only what it was made with is saved, and a library may have changed these since.
    for key in ("padding_side", "truncation_side"):
        tokenizer.init_kwargs[key] = getattr(tokenizer, key)
    tokenizer.save_pretrained(folder / TOKENIZER)


def save_processor(processor: Any, folder: Path) -> None:
    require_torch_free(processor)
    processor.save_pretrained(folder / PROCESSOR)
