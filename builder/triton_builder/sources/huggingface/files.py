"""Fetches the files that a transformers model has beside its weights."""

import fnmatch
import json
import posixpath
from collections.abc import Collection
from pathlib import Path

from triton_builder.core.errors import InputError
from triton_builder.sources.checkpoints.layouts import fetch_present
from triton_builder.sources.fetcher import Fetcher
from triton_builder.system.storage.located import Located
from triton_builder.system.storage.store import Store

CONFIGS = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json")
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "chat_template.jinja"),
)
ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
# sentence-transformers' list of modules, its own settings, and those of its first module.
MODULES, MODULES_CONFIG, FIRST_MODULE_CONFIG = "modules.json", "config_sentence_transformers.json", "sentence_*.json"
ACTIVATION_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")  # in a cross-encoder's config.json


def has_tokenizer(files: Collection[str]) -> bool:
    """Whether these files hold a tokenizer that the tokenizers library can run."""
    return "tokenizer.json" in files or "vocab.txt" in files or {"vocab.json", "merges.txt"} <= set(files)


def small_files(store: Store, folder: str) -> dict[str, Path]:
    """Returns the settings, the tokenizer and the processors, and sentence-transformers' further modules."""
    files = fetch_present(store, folder, (*CONFIGS, *TOKENIZER, MODULES, MODULES_CONFIG))
    if MODULES not in files:
        return files
    names = fnmatch.filter(store.names(folder), FIRST_MODULE_CONFIG)
    for path in _module_folders(files[MODULES]):
        weights = fetch_present(store, folder, [f"{path}/model.safetensors"])
        files |= weights
        names += [f"{path}/config.json", *([] if weights else [f"{path}/pytorch_model.bin"])]
    return files | fetch_present(store, folder, names)


def fetch_adapter(fetcher: Fetcher, written: str) -> Located:
    return fetcher.some_of(written, lambda store, folder: fetch_present(store, folder, ADAPTER), ADAPTER[0])


def _module_folders(modules: Path) -> list[str]:
    try:
        paths = [posixpath.normpath(module["path"]) for module in json.loads(modules.read_bytes())]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"its {MODULES} is not a list of sentence-transformers' modules: {error!r}") from error
    if strays := [path for path in paths if posixpath.isabs(path) or path.split("/")[0] == ".."]:
        raise InputError(f"its {MODULES} names a module outside its folder, {strays[0]}")
    return [path for path in paths if path != "."]
