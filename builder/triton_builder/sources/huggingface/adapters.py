"""Loads a PEFT adapter into a transformers model, and merges it into the weights."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from triton_builder.core.errors import InputError, abridge, needs_extra
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.system.storage.located import Located

with needs_extra("peft", "an adapter"):
    import peft
    from peft.tuners.tuners_utils import BaseTunerLayer

CLASSES = {
    "SEQ_CLS": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "TOKEN_CLS": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "QUESTION_ANS": transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    "CAUSAL_LM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "SEQ_2_SEQ_LM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "FEATURE_EXTRACTION": transformers.MODEL_MAPPING,
}
HEAD = re.compile(r"\.(classifier(\.out_proj)?|score)\.weight$")
PREFIX = "base_model.model."


class Adapter:
    def __init__(self, located: Located) -> None:
        self._located = located
        with self._folder() as folder, reported_as(InputError, "PEFT cannot read the adapter"):
            self.config = peft.PeftConfig.from_pretrained(folder)
            self._weights = peft.load_peft_weights(folder, device="cpu")
        if self.config.is_prompt_learning:
            raise InputError("the adapter is a learnt prompt, which cannot be merged into the weights")

    @property
    def keys(self) -> set[str]:
        """Those of its weights, as the base model names them."""
        return {key.removeprefix(PREFIX) for key in self._weights}

    def architecture(self, base: Any) -> str | None:
        """Returns the class that it was trained in, given the base model's config."""
        classes = CLASSES.get(self.config.task_type, {})
        if type(base) in classes and not (base.is_encoder_decoder and self.config.task_type == "CAUSAL_LM"):
            return str(classes[type(base)].__name__)
        return (self.config.auto_mapping or {}).get("base_model_class")

    def head(self, base: Any) -> dict[str, int]:
        """Returns the changes to the base model's config that its own head needs."""
        counts = [len(weight) for key, weight in self._weights.items() if HEAD.search(key)]
        return {"num_labels": counts[-1]} if counts and counts[-1] != base.num_labels else {}

    def load_into(self, model: Any) -> None:
        """PEFT only warns of weights that do not match, and leaves the base model as it was."""
        with self._folder() as folder, reported_as(InputError, "the adapter does not fit its base model"):
            adapted = peft.PeftModel.from_pretrained(model, folder)
        own = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
        known = {PREFIX + key for key in model.state_dict()}
        if odd := sorted((own - self._weights.keys()) | (self._weights.keys() - own - known)):
            raise InputError(
                f"the adapter does not fit its base model in: {abridge(odd)}", "Check which model it was trained on."
            )

    @contextmanager
    def _folder(self) -> Iterator[str]:
        if "adapter_config.json" not in self._located.files or len(self._located.files) < 2:
            raise InputError(f"{self._located.origin} needs both adapter_config.json and adapter_model.safetensors")
        with tempfile.TemporaryDirectory() as scratch:
            yield str(self._located.gather(Path(scratch)))


def merge_adapter(module: torch.nn.Module) -> None:
    with reported_as(InputError, "the adapter cannot be merged"):
        for layer in [layer for layer in module.modules() if isinstance(layer, BaseTunerLayer)]:
            layer.merge(safe_merge=True)
