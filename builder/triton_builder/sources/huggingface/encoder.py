"""Wraps a transformers model in a module that takes and returns tensors only."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from triton_builder.core.errors import InputError, abridge, suggest
from triton_builder.sources.eager.outputs import Named

Tensor = torch.Tensor

OWN_FACTORY = "Write a factory that returns a module of tensors, and run triton-builder init FILE.py:NAME."
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1),
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e4).max(1).values,
    "cls": lambda states, mask: states[:, 0],
    "last": lambda states, mask: (states * mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))).sum(1),
}


class Encoder(torch.nn.Module):
    """An encoder or a classifier. It takes the model's own keywords, and gives its outputs under their own names."""

    def __init__(self, model: Any, pooling: str | None = None, *, normalize: bool = False) -> None:
        super().__init__()
        self.model, self._pooling, self._normalize = model, pooling, normalize

    def forward(self, **inputs: Any) -> dict[str, Any]:
        outputs = Named(checked_call(self.model, inputs))
        if self._pooling:
            if "last_hidden_state" not in outputs:
                raise InputError(f"args.pooling needs hidden states, and the model gives only {abridge(outputs)}")
            states = outputs["last_hidden_state"]
            mask = inputs.get("attention_mask", torch.ones_like(states[..., 0]))
            pooled = POOLINGS[self._pooling](states, mask[..., None].to(states.dtype))
            outputs["embedding"] = torch.nn.functional.normalize(pooled, dim=-1) if self._normalize else pooled
        return outputs

    def text_features(self, **inputs: Any) -> Named:
        return self._tower(self.model.get_text_features, inputs)

    def image_features(self, **inputs: Any) -> Named:
        return self._tower(self.model.get_image_features, inputs)

    def audio_features(self, **inputs: Any) -> Named:
        return self._tower(self.model.get_audio_features, inputs)

    def _tower(self, features: Callable[..., Any], inputs: dict[str, Any]) -> Named:
        """Runs one half of a model such as CLIP."""
        require_known(self.model, inputs)
        vectors = result if isinstance(result := features(**inputs), Tensor) else result.pooler_output
        return Named(embedding=torch.nn.functional.normalize(vectors, dim=-1) if self._normalize else vectors)


class EndTokenClassifier(Encoder):
    """An encoder-decoder that classifies a text at its last end token, as BART does.

    Its own `forward` fails unless all rows have equally many of those, so requests could not share a batch.
    """

    def forward(self, **inputs: Any) -> dict[str, Any]:
        model, ids = self.model, inputs["input_ids"]
        require_known(model, inputs)
        if hasattr(model, "_shift_right"):  # T5 leaves that to its classifier
            inputs.setdefault("decoder_input_ids", model._shift_right(ids))
        states = model.base_model(**inputs | {"use_cache": False})[0]
        is_end = (ids == model.config.eos_token_id).long()
        last = (is_end * torch.arange(ids.shape[1], device=ids.device)).amax(1)
        chosen = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))
        return Named(logits=model.classification_head(chosen[:, 0]))


def with_own_config(model: Any) -> Any:
    """Returns a model with the same weights, whose config may be changed."""
    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    return twin


def checked_call(model: Any, inputs: dict[str, Any]) -> Any:
    require_known(model, inputs)
    return model(**inputs)


def require_known(model: Any, inputs: dict[str, Any]) -> None:
    """transformers' models ignore a misspelt keyword."""
    known = [name for name in inspect.signature(model.forward).parameters if name != "kwargs"]
    for name in inputs.keys() - {*known, "use_cache", "output_hidden_states", "output_attentions"}:
        raise InputError(f"{type(model).__name__} takes no '{name}'; {suggest(name, known)}")
