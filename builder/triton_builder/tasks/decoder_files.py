"""Writes a decoding task's tokenizer and settings."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from triton_builder.core.axes import size_of
from triton_builder.core.contract import corners
from triton_builder.core.errors import InputError
from triton_builder.core.manifest import gatherer_of
from triton_builder.spec.decoders import limits_of
from triton_builder.tasks.folder import write_settings
from triton_builder.tasks.original import Original
from triton_builder.tasks.runtime.interfaces import FILTERS, TOKENIZER

# transformers' defaults for the settings that the runtime applies.
NUMBERS = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
NUMBERS |= dict.fromkeys(("min_length", "min_new_tokens", "max_new_tokens", "no_repeat_ngram_size"), 0)
LISTS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings")
LISTS_OF_ONE = tuple(f"{kind}_token_id" for kind in ("bos", "eos", "decoder_start", "forced_bos", "forced_eos"))
# The settings that it lacks, each with the value that turns it off.
LACKING: dict[str, object] = {
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "condition_on_prev_tokens"), 0),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "top_h", "watermarking_config")),
    **dict.fromkeys(("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold")),
}


def write_task(original: Original, kind: str, folder: Path) -> None:
    settings: dict[str, Any] = {"decoding": _decoding(original), "generation": _generation(original.generation)}
    if kind == "transcribe":
        settings["speech"] = _speech(original)
        np.save(folder / FILTERS, original.processors.audio.mel_filters.astype(np.float32))
    else:
        settings["prompt_tokens"] = _prompt_tokens(original, settings["decoding"])
    settings["text"] = _text(original.tokenizer)
    backend = original.tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.save(str(folder / TOKENIZER), pretty=False)
    write_settings(folder, settings)


def _decoding(original: Original) -> dict[str, Any]:
    project, name = original.project, original.project.spec.tasks[original.name].model
    decoder = project.spec.models[name]
    settings = vars(limits_of(project, name)) | {"decoder": name, "gatherer": gatherer_of(original.name)}
    if cross := decoder.links.get("cross"):
        if not (encoder := project.spec.models[cross[0]].links.get("encoder_hidden_states")):
            raise InputError(
                f"{cross[0]} must take 'encoder_hidden_states' from an encoder", "Use {from: MODEL.OUTPUT}."
            )
        settings |= {"encoder": encoder, "cross": cross, "takes_mask": "attention_mask" in decoder.inputs}
    return settings


def _prompt_tokens(original: Original, decoding: dict[str, Any]) -> list[int]:
    """Returns the fewest and the most tokens of a prompt."""
    if "encoder" not in decoding:
        return [1, decoding["context"] - 1]
    name = decoding["encoder"][0]
    inputs, (smallest, _, largest) = original.project.spec.models[name].inputs, corners(original.project.dims(name))
    if inputs.keys() != {"input_ids", "attention_mask"} or not decoding["takes_mask"]:
        raise InputError(
            f"generate needs {name} to take input_ids and attention_mask, and the decoder that mask too",
            "For speech, the task is transcribe.",
        )
    return [size_of(inputs["input_ids"].shape[-1], sizes) for sizes in (smallest, largest)]  # type: ignore[index]


def _generation(config: Any) -> dict[str, Any]:
    for key, off in LACKING.items():
        if (value := getattr(config, key, None)) not in (None, off):
            raise InputError(
                f"its generation config has {key}: {value}, which a task does not apply",
                f"To do without it, give the task generation: {{{key}: null}}.",
            )
    given = {key: value for key, value in config.to_dict().items() if value is not None}
    settings = {key: given.get(key, default) for key, default in NUMBERS.items()}
    for key, value in settings.items():
        if not isinstance(value, int | float) or value < 0:
            raise InputError(f"generation: {key} must be a number from 0 up, not {value!r}")
    lists = {key: given.get(key, []) for key in (*LISTS, *LISTS_OF_ONE)}
    settings |= {key: value if isinstance(value, list) else [value] for key, value in lists.items()}
    return settings | {"do_sample": bool(settings["do_sample"] and settings["temperature"])}


def _text(tokenizer: Any) -> dict[str, Any]:
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    spaced = "a , b ."  # whether decoding cleans up depends on the kind of tokenizer, too
    tokens = tokenizer.backend_tokenizer.encode(spaced, add_special_tokens=False).ids
    return {
        # These tags only mark the assistant's tokens for training.
        "chat_template": re.sub(
            r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template
        ),
        "special_tokens": {key: str(token) for key, token in tokenizer.special_tokens_map.items()},
        "cleans_up": tokenizer.decode(tokens) != tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False),
    }


def _speech(original: Original) -> dict[str, Any]:
    if original.model.config.model_type != "whisper":
        raise InputError(f"transcribe takes a Whisper or a CTC model, not a {type(original.model).__name__}")
    config, extractor = original.generation.to_dict(), original.processors.audio
    if config.get("no_timestamps_token_id") is None:
        raise InputError(
            "its generation_config.json is missing, or lacks Whisper's tokens",
            "Copy that file from the model that it was trained from.",
        )
    codes = {key.strip("<|>"): [token] for key, token in config.get("lang_to_id", {}).items()} or {"en": []}
    forced = dict(config.get("forced_decoder_ids") or ())
    own = next((code for code, tokens in codes.items() if tokens in ([], [forced.get(1)])), "")
    tasks = config.get("task_to_id") if config.get("lang_to_id") else None
    return {
        "rate": extractor.sampling_rate,
        "hop": extractor.hop_length,
        "window": extractor.nb_max_frames,
        "languages": codes | {LANGUAGES[code]: tokens for code, tokens in codes.items() if code in LANGUAGES},
        "language": (config.get("language") or own).strip("<|>").lower(),
        "task": [tasks.get(config.get("task")) or forced.get(2) or tasks["transcribe"]] if tasks else [],
        "no_timestamps": config["no_timestamps_token_id"],
        "always_timed": bool(config.get("return_timestamps")),
        "latest_start": config.get("max_initial_timestamp_index"),
    }
