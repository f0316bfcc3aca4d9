"""Lets a library call a model that is not a plain transformers model, so that its steps around it are still its own."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from triton_builder.core.cases import Arrays


class StandIn(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig

    def __init__(self, config: Any, main_input_name: str, run: Callable[[Arrays], Arrays]) -> None:
        """`run` takes one row's features, and returns its outputs by transformers' names."""
        super().__init__(config)
        self.main_input_name = main_input_name
        self._run = run
        self.marker = torch.nn.Parameter(torch.zeros(()))  # a library reads the device and the dtype from a weight

    def forward(self, **features: Any) -> Any:
        tensors = {name: value for name, value in features.items() if isinstance(value, torch.Tensor)}
        outputs = self._run({name: tensor[0].cpu().numpy() for name, tensor in tensors.items()})
        return transformers.utils.ModelOutput(
            {name: torch.tensor(array[None], device=self.device).float() for name, array in outputs.items()}
        )
