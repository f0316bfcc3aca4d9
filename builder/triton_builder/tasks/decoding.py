"""The build side of the tasks that run a decoding loop."""

import copy
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import InputError
from triton_builder.core.manifest import gatherer_of
from triton_builder.sources.huggingface.encoder import with_own_config
from triton_builder.spec.decoders import limits_of
from triton_builder.tasks.builder import TaskBuilder
from triton_builder.tasks.folder import require_fast, save_tokenizer
from triton_builder.tasks.generation_config import applied, with_changes
from triton_builder.tasks.local_decoding import LocalTask
from triton_builder.tasks.outcome import errors_against
from triton_builder.tasks.reference import LibraryReference
from triton_builder.tasks.runtime.batch import DecoderSettings
from triton_builder.tasks.runtime.decoding import Decoding
from triton_builder.tasks.runtime.folder import save_settings
from triton_builder.verification.judging import Standard

NO_TIE = "No tie explains it, so the model's own generate does something that a task does not."


class DecodingBuilder(TaskBuilder):
    """A kind overrides `write`, `compare` and `example`."""

    runtime: type[Decoding]
    server = "decoding_server"
    generation_keys: Collection[str] = ()  # that it reads beyond those of transformers' GenerationConfig

    def __init__(self, reference: LibraryReference, folder: Path) -> None:
        super().__init__(reference, folder)
        self.config = with_changes(reference.model.generation_config, reference.task.generation, self.generation_keys)
        self.limits = limits_of(reference.project, reference.task.model)
        self.decoder = self._decoder_settings()
        self.tokenizer = reference.files.tokenizer
        require_fast(self.tokenizer)
        self.write()
        self.generation = applied(self.config)
        if self.generation.num_beams > self.limits.batch:
            raise InputError(
                f"its generation config has num_beams: {self.generation.num_beams}, and the max of the decoder's "
                f"batch is {self.limits.batch}",
                "Raise that max, or give the task generation: {num_beams: 1}.",
            )
        if not self.limits.takes_padding:
            self.notes.append("Its decoder takes no padding, so only texts at the same position share a step.")
        save_tokenizer(self.tokenizer, folder)
        save_settings(folder, self.decoder, self.generation)
        self.local = LocalTask(reference, self.runtime, folder)

    def write(self) -> None:
        """Writes the files that only its kind has. It may take its own settings out of `config`."""
        raise NotImplementedError

    def example(self) -> dict[str, str | int]:
        raise NotImplementedError

    def answer(self, request: Arrays) -> Arrays:
        return self.local.answer(request)

    def evidence(self) -> dict[str, Any]:
        name, decoder = self.reference.name, self.reference.task.model
        others = [model for model in self.reference.project.needs(name) if model != decoder]
        return {"calls": [decoder, *others, gatherer_of(name)], "example": self.example()}

    def library_model(self) -> Any:
        """Returns the transformers model with the spec's generation config. A setting that it removes stays away."""
        model = with_own_config(self.reference.model)
        model.generation_config = copy.deepcopy(self.config)
        model.generation_config.update(num_return_sequences=1, return_dict_in_generate=False)
        return model

    @property
    def standard(self) -> Standard:
        return Standard(self.reference.project.tolerance(self.reference.name), json=self.contract.json_outputs)

    def require_same(self, got: Arrays, expected: Arrays) -> None:
        errors_against(got, expected, self.standard, lambda: NO_TIE)

    def _decoder_settings(self) -> DecoderSettings:
        models, name = self.reference.project.spec.models, self.reference.task.model
        settings = DecoderSettings(name, gatherer_of(self.reference.name), **dataclasses.asdict(self.limits))
        cross = models[name].links.get("cross")
        states_reader = cross[0] if cross else name
        if not (cross or "encoder_hidden_states" in models[name].inputs):
            return settings
        if not (encoder := models[states_reader].links.get("encoder_hidden_states")):
            raise InputError(
                f"{states_reader} must take 'encoder_hidden_states' from an encoder", "Use {from: MODEL.OUTPUT}."
            )
        takes_mask = "attention_mask" in models[name].inputs
        return dataclasses.replace(settings, encoder=encoder, cross=cross or (), takes_mask=takes_mask)
