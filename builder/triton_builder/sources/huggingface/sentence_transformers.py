"""Reads what sentence-transformers does before and after the model, from the files that it saves."""

import posixpath
from typing import Any

from triton_builder.core.errors import InputError
from triton_builder.sources.huggingface.processors import Processors

POOLING_NAMES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "last"}
ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid"}
OWN_FACTORY = "Write a factory that returns a module of tensors, and run triton-builder init FILE.py:NAME."


def pooling(files: Processors) -> dict[str, Any]:
    """Returns the source's args for the steps after the encoder. Omitting one would give other vectors."""
    args: dict[str, Any] = {}
    for step in list(files.read("modules.json"))[1:]:
        kind = step["type"].rpartition(".")[2]
        if kind == "Normalize":
            args["normalize"] = True
        elif kind == "Pooling":
            settings = files.read(posixpath.join(step["path"], "config.json"))
            flags = [
                key.removeprefix("pooling_mode_")
                for key, on in settings.items()
                if key.startswith("pooling_mode_") and on
            ]
            modes = [POOLING_NAMES.get(mode, mode) for mode in flags or [str(settings.get("pooling_mode"))]]
            if len(modes) > 1 or modes[0] not in POOLING_NAMES.values():
                raise InputError(f"its pooling, {' and '.join(modes)}, is not mean, cls, max or last", OWN_FACTORY)
            if not settings.get("include_prompt", True) and any(prompts(files)[0].values()):
                raise InputError("its pooling leaves out the tokens of its prompts", OWN_FACTORY)
            args["pooling"] = modes[0]
        else:
            raise InputError(f"its sentence-transformers pipeline has a {kind} step", OWN_FACTORY)
    return args


def prompts(files: Processors) -> tuple[dict[str, str], str]:
    """Returns the texts that may go before an input, by name, and the name of the default one."""
    settings = files.read("config_sentence_transformers.json")
    return {name: text or "" for name, text in (settings.get("prompts") or {}).items()}, settings.get(
        "default_prompt_name"
    ) or ""


def most_tokens(files: Processors) -> int | None:
    most: int | None = files.read("sentence_bert_config.json").get("max_seq_length")
    return most


def lowers_case(files: Processors) -> bool:
    return bool(files.read("sentence_bert_config.json").get("do_lower_case"))


def own_activation(files: Processors) -> str | None:
    """Returns the class that a cross-encoder applies to its logit. Versions have kept it in different places."""
    config = files.read("config.json")
    places = (files.read("config_sentence_transformers.json"), config.get("sentence_transformers") or {})
    paths = (*(place.get("activation_fn") for place in places), config.get("sbert_ce_default_activation_function"))
    return next((str(path).rpartition(".")[2] for path in paths if path), None)


def activation(files: Processors) -> str:
    if (name := own_activation(files) or "Sigmoid") not in ACTIVATIONS:
        raise InputError(f"its scores go through a {name}", "Choose another with the task's 'activation'.")
    return ACTIVATIONS[name]
