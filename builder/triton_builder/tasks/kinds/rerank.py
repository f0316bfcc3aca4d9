"""`rerank`. Its reference is `CrossEncoder.predict`."""

from typing import Any

import torch

from triton_builder.core.contract import Tensor
from triton_builder.core.errors import InputError
from triton_builder.sources.huggingface.draft import DraftedModel
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.rerank import Rerank, RerankSettings
from triton_builder.tasks.sentences import SentencesBuilder
from triton_builder.tasks.single_pass import unfit_output
from triton_builder.tasks.tensors import columns

ACTIVATIONS = {
    "none": torch.nn.Identity(),
    "sigmoid": torch.nn.Sigmoid(),
    "tanh": torch.nn.Tanh(),
}


def model_for(drafted: DraftedModel) -> str | None:
    if not drafted.is_a("ForSequenceClassification"):
        return drafted.last if drafted.is_cross_encoder else None
    may_be_one = drafted.is_cross_encoder or not drafted.config.problem_type
    return drafted.last if may_be_one and drafted.config.num_labels == 1 else None


class RerankBuilder(SentencesBuilder):
    runtime = Rerank
    library_class = "CrossEncoder"
    ranks = (1, 2)
    scales = {"score": 1}

    def settings(self) -> RerankSettings:
        if self.width != 1:
            raise unfit_output(self.reference, self.output, self.shapes[self.output])
        return RerankSettings(self._activation)

    def outputs(self) -> list[Tensor]:
        return columns("float32", "score")

    def evidence(self) -> dict[str, Any]:
        return super().evidence() | {"probabilities": ["score"] if self._activation == "sigmoid" else []}

    def around_stand_in(self, library: Any) -> None:
        del library[1:]
        library[0].module_output_name = "scores"
        for reading in library[0].modality_config.values():
            reading["method_output_name"] = "last_hidden_state"

    def ask(self, library: Any, row: Row) -> Row:
        chosen = self.reference.task.activation
        options = {"prompt_name": self.prompt_name(row), "activation_fn": chosen and ACTIVATIONS[chosen]}
        return {"score": library.predict([self.medium.for_library(row)], show_progress_bar=False, **options)}

    @property
    def _activation(self) -> str:
        chosen, own = self.reference.task.activation, type(self.library.activation_fn)
        if chosen == "softmax":
            raise InputError("activation: the softmax of a single score is always 1", "Use sigmoid or none.")
        if chosen:
            return chosen
        for name, activation in ACTIVATIONS.items():
            if type(activation) is own:
                return name
        raise InputError(f"its activation_fn is a {own.__name__}", "Choose another with the task's 'activation'.")


make_builder = RerankBuilder
