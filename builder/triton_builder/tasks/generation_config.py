"""Reads a model's generation config into the settings that a task applies, and refuses any other."""

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import transformers

from triton_builder.core.errors import InputError, suggest
from triton_builder.tasks.runtime.generation import RANGES, Generation, allowed_range

# These change how transformers computes a text, or what it returns beside it, and never the best text itself.
HARMLESS = (
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "remove_invalid_values", "pad_token_id"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("num_return_sequences", "prompt_lookup_num_tokens", "max_matching_ngram_size", "use_mtp", "is_assistant"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "transformers_version", "_from_model_config"),
)
OFF_AT_ONE = ("guidance_scale", "encoder_repetition_penalty", "typical_p", "num_beam_groups")


def with_changes(config: Any, changes: Mapping[str, Any], further_keys: Collection[str] = ()) -> Any:
    """Returns a copy of a generation config with the spec's changes."""
    changed = copy.deepcopy(config)
    known = {*changed.to_dict(), *further_keys}
    for key, value in changes.items():
        if key not in known:
            raise InputError(f"generation: transformers has no setting '{key}'; {suggest(key, known)}")
        setattr(changed, key, value)
    return changed


def applied(config: Any) -> Generation:
    """A key that transformers does not define is one model's own, and its task looks after it."""
    defined = transformers.GenerationConfig().to_dict()
    given = {key: value for key, value in config.to_dict().items() if key in defined and value is not None}
    defaults, settings = dataclasses.asdict(Generation()), {}
    for key, value in given.items():
        if key in defaults:
            settings[key] = _checked(key, value, defaults[key])
        elif key not in HARMLESS and value and not (key in OFF_AT_ONE and value == 1):
            raise InputError(
                f"its generation config has {key}: {value}, which a task does not apply",
                f"To do without it, give the task generation: {{{key}: null}}.",
            )
    generation = Generation(**settings)
    if generation.temperature == 0:  # it means greedy, and a request may still turn sampling on
        return dataclasses.replace(generation, do_sample=False, temperature=1.0)
    return generation


def _checked(key: str, value: Any, default: Any) -> Any:
    if isinstance(default, list):
        return list(value) if isinstance(value, list | tuple) else [value]
    if key == "early_stopping" and value == "never":
        return value
    number, noun = (int | float, "a number") if isinstance(default, float) else (int, "a whole number")
    least, greatest = RANGES.get(key, (0, math.inf))
    if not isinstance(value, number):
        raise InputError(f"generation: {key} must be {noun}, not {value!r}")
    if not least <= value <= greatest:
        raise InputError(f"generation: {key} must be {allowed_range(least, greatest)}, not {value!r}")
    return value
