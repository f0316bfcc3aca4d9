"""The small files of a transformers model: its settings, its tokenizer and its processors."""

import functools
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from triton_builder.core.errors import InputError
from triton_builder.sources.eager.user_code import reported_as

VOCABULARIES = {"tokenizer.json", "vocab.txt", "vocab.json"}
NAME_IT = "Save it into the model's folder, or name its files with the task's 'processor'."


class Processors:
    def __init__(self, files: Mapping[str, Path]) -> None:
        self.files = files

    def read(self, name: str) -> Any:
        """Returns a JSON file's content, which is empty if there is no such file."""
        try:
            return json.loads(self.files[name].read_bytes()) if name in self.files else {}
        except ValueError as error:
            raise InputError(f"its {name} is not valid JSON: {error}") from error

    @property
    def is_timm(self) -> bool:
        return "pretrained_cfg" in self.read("config.json")

    @property
    def has_processor(self) -> bool:
        """Whether it says how to prepare images or audio. timm's models do so in their config."""
        return self.is_timm or bool(self.files.keys() & {"preprocessor_config.json", "processor_config.json"})

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not self.files.keys() & VOCABULARIES:
            raise InputError("it has no tokenizer.json", NAME_IT)
        return self._loaded(transformers.AutoTokenizer, "tokenizer")

    @functools.cached_property
    def image(self) -> Any:
        """The one on Pillow, which is what most models were trained with, and needs no torchvision."""
        return self._processor(transformers.AutoImageProcessor, "image processor", backend="pil")

    @functools.cached_property
    def audio(self) -> Any:
        return self._processor(transformers.AutoFeatureExtractor, "feature extractor")

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            for name, file in self.files.items():
                link = Path(scratch, name)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.absolute())
            yield Path(scratch)

    def _processor(self, kind: Any, what: str, **options: str) -> Any:
        if not self.has_processor:
            raise InputError("it has no preprocessor_config.json", NAME_IT)
        return self._loaded(kind, what, **options)

    def _loaded(self, kind: Any, what: str, **options: str) -> Any:
        with self.folder() as folder, reported_as(InputError, f"transformers cannot load its {what}"):
            return kind.from_pretrained(folder, trust_remote_code=False, **options)
