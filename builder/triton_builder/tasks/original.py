"""The transformers model behind a task, with its own tokenizer and processor."""

import copy
import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from triton_builder.core.errors import InputError, suggest
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.huggingface import HuggingFace, has_tokenizer
from triton_builder.sources.reference import Reference
from triton_builder.spec.project import Project


@dataclass(frozen=True)
class Original:
    project: Project
    reference: Reference
    name: str  # the task's

    @property
    def source(self) -> str:
        return str(self.project.spec.models[self.project.spec.tasks[self.name].model].source)

    @property
    def model(self) -> Any:
        return self.reference.sources[self.source].module.model

    @functools.cached_property
    def generation(self) -> Any:
        """The model's generation config, with the spec's changes."""
        config, changes = copy.deepcopy(self.model.generation_config), self.project.spec.tasks[self.name].generation
        known = {*config.to_dict(), "language", "task"}
        for key, value in changes.items():
            if key not in known:
                raise InputError(f"generation: transformers has no setting '{key}'; {suggest(key, known)}")
            setattr(config, key, value)
        return config

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not has_tokenizer(self.project.located[self.source, HuggingFace.key].files):
            raise InputError(
                f"sources.{self.source} has no tokenizer.json", "Save the model's tokenizer into its folder."
            )
        return self._loaded(transformers.AutoTokenizer, "tokenizer")

    @functools.cached_property
    def feature_extractor(self) -> Any:
        return self._loaded(transformers.AutoFeatureExtractor, "feature extractor")

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self.reference.device)

    def greedy(self, inputs: torch.Tensor, **options: Any) -> Any:
        """Runs transformers' generate. A setting that the spec has removed must not come back from the model's own."""
        with mock.patch.object(self.model, "generation_config", copy.deepcopy(self.generation)):
            single = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
            return self.model.generate(inputs, **single, **options)

    def _loaded(self, kind: Any, what: str) -> Any:
        with tempfile.TemporaryDirectory() as scratch, reported_as(InputError, f"transformers cannot load its {what}"):
            folder = self.project.located[self.source, HuggingFace.key].gather(Path(scratch))
            return kind.from_pretrained(folder, trust_remote_code=False)
