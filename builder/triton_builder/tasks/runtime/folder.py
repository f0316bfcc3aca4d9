"""What a task's version folder holds beside this code: its settings, and transformers' tokenizer or processor."""

import dataclasses
import json
from pathlib import Path
from typing import Any, TypeVar

SETTINGS, TOKENIZER, PROCESSOR = "task.json", "tokenizer", "processor"
REPLACED_EXTRACTOR = "ASTFeatureExtractor"
Settings = TypeVar("Settings")


def save_settings(folder: Path, *sections: Any) -> None:
    """Adds dataclasses to the settings, each under the name of its class."""
    file = folder / SETTINGS
    saved = json.loads(file.read_bytes()) if file.exists() else {}
    for section in sections:
        saved[type(section).__name__] = dataclasses.asdict(section)
    file.write_text(json.dumps(saved, indent=1))


def load_settings(folder: Path, kind: type[Settings]) -> Settings:
    return kind(**json.loads((folder / SETTINGS).read_bytes())[kind.__name__])


def load_tokenizer(folder: Path) -> Any:
    import tokenizers
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / TOKENIZER, trust_remote_code=False)
    if hasattr(tokenizer, "backend_tokenizer"):
        # Some classes make their normalizer anew, which loses sentence-transformers' do_lower_case.
        saved = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER / "tokenizer.json"))
        tokenizer.backend_tokenizer.normalizer = saved.normalizer
    return tokenizer


def load_image_processor(folder: Path) -> Any:
    import transformers

    return transformers.AutoImageProcessor.from_pretrained(folder / PROCESSOR, backend="pil", trust_remote_code=False)


def load_feature_extractor(folder: Path) -> Any:
    import transformers

    settings = json.loads((folder / PROCESSOR / "preprocessor_config.json").read_bytes())
    if settings["feature_extractor_type"] == REPLACED_EXTRACTOR:
        from .filter_banks import FilterBanks

        return FilterBanks(settings)
    return transformers.AutoFeatureExtractor.from_pretrained(folder / PROCESSOR, trust_remote_code=False)
