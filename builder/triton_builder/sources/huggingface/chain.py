"""Loads sentence-transformers' own chain of modules around a transformers model, and wraps it for an export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from triton_builder.core.errors import InputError, needs_extra
from triton_builder.sources.eager.outputs import Named
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.huggingface.encoder import OWN_FACTORY, Encoder, require_known
from triton_builder.sources.huggingface.files import ACTIVATION_KEYS, MODULES, MODULES_CONFIG
from triton_builder.sources.huggingface.processors import Processors
from triton_builder.sources.huggingface.quiet import quiet_libraries

with needs_extra("huggingface", "a sentence-transformers model"):
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.base.modules import Transformer

CLASSES = {"SentenceTransformer": SentenceTransformer, "CrossEncoder": CrossEncoder}
OUTPUTS = {"logits": "scores", "embedding": "sentence_embedding", "last_hidden_state": "token_embeddings"}


def saved_class(files: Processors) -> Any:
    """Returns the library's class that saved these files. None for a plain model, or one of another kind."""
    if MODULES not in files.files:
        return None
    return CLASSES.get(files.read(MODULES_CONFIG).get("model_type", "SentenceTransformer"))


def load_library(kind: Any, folder: Path, make: Callable[..., Any], device: str = "cpu") -> Any:
    """Returns a SentenceTransformer or a CrossEncoder, whose transformers model comes from `make`.

    `make` gets the library's own loader, with its arguments bound.
    """
    with (
        reported_as(InputError, "sentence-transformers cannot load it", OWN_FACTORY),
        _models_from(make),
        quiet_libraries(),
    ):
        library = kind(str(folder), device=device, local_files_only=True)
    if not isinstance(library[0], Transformer):
        raise InputError(f"its first module is a {type(library[0]).__name__}, not a transformers model", OWN_FACTORY)
    return library


def first_module(files: Processors, model: Any) -> Any:
    """Returns the library's first module around a model whose files may be a tokenizer alone."""
    saved = files.read("config.json")
    model.config.update({key: saved[key] for key in ACTIVATION_KEYS if key in saved})
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    with (
        _models_from(lambda _: model),
        mock.patch.object(Transformer, "_load_config", return_value=(model.config, False)),
        mock.patch.object(transformers.AutoProcessor, "from_pretrained", return_value=files.tokenizer),
    ):
        return Transformer("", modality_config=text, module_output_name="token_embeddings")


@contextmanager
def _models_from(make: Callable[..., Any]) -> Iterator[None]:
    load = Transformer._load_model  # the library has no public way to be given a model

    def replaced(module: Any, *arguments: Any, **options: Any) -> Any:
        return make(lambda **more: load(module, *arguments, **options | more))

    with mock.patch.object(Transformer, "_load_model", replaced):
        yield


class Chain(Encoder):
    """The library's modules in turn. It takes what a tokenizer gives, and `prompt_length` if pooling needs that."""

    def __init__(self, library: Any, model: Any) -> None:
        super().__init__(model)
        first, *rest = library
        first.model = model
        self._first = (first,)  # not a sub-module, so that the model's weights keep one name
        self.steps = torch.nn.ModuleList(rest)

    @property
    def skips_prompt(self) -> bool:
        return not all(getattr(step, "include_prompt", True) for step in self.steps)

    def forward(self, *, prompt_length: torch.Tensor | None = None, **inputs: Any) -> dict[str, Any]:
        require_known(self.model, inputs)
        (first,) = self._first
        features = dict(inputs, modality="text" if "text" in first.modality_config else "message")
        if first.module_output_name == "causal_logits":
            features["logits_to_keep"] = 1
        features = first(features)
        for step in self.steps:
            if prompt_length is not None and not getattr(step, "include_prompt", True):
                # The library's own way takes one length for a whole batch, as a Python number.
                mask = features["attention_mask"]
                features["attention_mask"] = mask * (mask.cumsum(1) > prompt_length)
            features = step(features)
        return Named({name: features[key] for name, key in OUTPUTS.items() if key in features})
