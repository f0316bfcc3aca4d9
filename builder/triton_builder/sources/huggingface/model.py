"""Loads a transformers model, and wraps it in methods that take and return tensors only."""

import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from triton_builder.core.errors import InputError, abridge, suggest
from triton_builder.sources.eager.outputs import Named
from triton_builder.system.storage.located import Located

Tensor = torch.Tensor

# A model that was saved with one of these heads is used for its encoder.
PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1),
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e4).max(1).values,
    "cls": lambda states, mask: states[:, 0],
}


def read_config(folder: Path) -> Any:
    if not (folder / "config.json").exists():
        raise InputError("it has no config.json, so it is not a transformers model", "Give the source a 'factory'.")
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise InputError(
            f"transformers {transformers.__version__} cannot build it: {str(error).replace(str(folder), 'it')[:200]}",
            "Upgrade transformers. A model with code of its own, or from another library, needs a 'factory'.",
        ) from error


def model_class(config: Any, architecture: str | None = None) -> Any:
    """Returns the class that `architecture` names, or else the one that the model was saved from."""
    saved = next((name for name in config.architectures or () if not name.endswith(PRETRAINING_HEADS)), None)
    if architecture or (saved and hasattr(transformers, saved)):
        name = str(architecture or saved)
        if not hasattr(transformers, name):
            raise InputError(f"transformers has no '{name}'; {suggest(name, config.architectures or ())}")
        return getattr(transformers, name)
    return transformers.MODEL_MAPPING[type(config)]


def load(
    located: Located,
    *,
    overwritten: bool,
    architecture: str | None = None,
    pooling: str | None = None,
    normalize: bool = False,
    **options: Any,
) -> torch.nn.Module:
    """Loads and wraps the model. With `overwritten`, its files may lack weights, since a checkpoint is loaded next."""
    if pooling is not None and pooling not in POOLINGS:
        raise InputError(f"there is no pooling '{pooling}'; {suggest(str(pooling), POOLINGS)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = located.gather(Path(scratch))
        kind = model_class(read_config(folder), architecture)
        model, report = kind.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    # transformers fills in what is missing with random numbers, and only logs that.
    random = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if any(key.startswith("pooler.") for key in random):
        model.pooler = None
    if not overwritten and (random := [key for key in random if not key.startswith("pooler.")]):
        raise InputError(
            f"{type(model).__name__} needs weights that its files lack: {abridge(random)}",
            "Name the class that was saved with args.architecture, or add the fine-tuned 'checkpoint'.",
        )
    return EncoderDecoder(model) if model.config.is_encoder_decoder else Encoder(model, pooling, normalize=normalize)


class Encoder(torch.nn.Module):
    """An encoder or a classifier. It takes the model's own keywords, and gives its outputs under their own names."""

    def __init__(self, model: Any, pooling: str | None = None, *, normalize: bool = False) -> None:
        super().__init__()
        self.model, self._pooling, self._normalize = model, pooling, normalize

    def forward(self, **inputs: Any) -> dict[str, Any]:
        outputs = Named(_call(self.model, inputs))
        if self._pooling:
            if "last_hidden_state" not in outputs:
                raise InputError(f"args.pooling needs hidden states, and the model gives only {abridge(outputs)}")
            states = outputs["last_hidden_state"]
            mask = inputs.get("attention_mask", torch.ones_like(states[..., 0]))
            pooled = POOLINGS[self._pooling](states, mask[..., None].to(states.dtype))
            outputs["embedding"] = torch.nn.functional.normalize(pooled, dim=-1) if self._normalize else pooled
        return outputs


class EncoderDecoder(Encoder):
    """Exposes the encoder and decoder to a decoding loop. With no key-value cache, a step takes all tokens so far."""

    def encode(self, **inputs: Any) -> Tensor:
        states: Tensor = _call(self.model.get_encoder(), inputs).last_hidden_state
        return states

    def next_token(self, decoder_input_ids: Tensor, encoder_hidden_states: Tensor, **inputs: Any) -> Tensor:
        """Returns the logits of the next token."""
        encoded = transformers.modeling_outputs.BaseModelOutput(last_hidden_state=encoder_hidden_states)
        inputs |= {"decoder_input_ids": decoder_input_ids, "encoder_outputs": encoded, "use_cache": False}
        if "decoder_attention_mask" in inspect.signature(self.model.forward).parameters:
            # With no mask, transformers looks for packed sequences, by an operator that tracing cannot export.
            inputs.setdefault("decoder_attention_mask", torch.ones_like(decoder_input_ids))
        if (head := self.model.get_output_embeddings()) is None:
            raise InputError(f"{type(self.model).__name__} has no head that predicts tokens")
        # The head is most of a small decoder's work, and only the last position's result is wanted.
        with head.register_forward_pre_hook(lambda _, given: given[0][:, -1:]):
            logits: Tensor = _call(self.model, inputs).logits
        return logits[:, -1]


def _call(model: Any, inputs: dict[str, Any]) -> Any:
    """Calls the model after checking the keywords, since transformers' models ignore a misspelt one."""
    known = [name for name in inspect.signature(model.forward).parameters if name != "kwargs"]
    for name in inputs.keys() - {*known, "use_cache", "output_hidden_states", "output_attentions"}:
        raise InputError(f"{type(model).__name__} takes no '{name}'; {suggest(name, known)}")
    return model(**inputs)
