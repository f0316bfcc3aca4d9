"""Drafts the models of a causal language model or an encoder-decoder."""

from typing import Any

from transformers.initialization import no_init_weights

from triton_builder.core.errors import InputError
from triton_builder.sources.drafting.draft import Draft, Noted, model_block
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.huggingface.decoder import Decoder, EncoderDecoder
from triton_builder.sources.huggingface.layouts import drafted_length
from triton_builder.sources.huggingface.processors import Processors
from triton_builder.sources.huggingface.shared_states import can_attend_to_states
from triton_builder.spec.schema import STEP

USUAL_CONTEXT, USUAL_DECODED = 1024, 512  # of a language model, and of an encoder-decoder, that states no limit
MOST_AT_ONCE, MOST_RECENT = 64, 16


def add_generator(draft: Draft, form: str, kind: Any, config: Any, files: Processors, encoded: dict[str, Any]) -> None:
    """Adds the models and their dims to the draft. `encoded` are the encoder's inputs, if there is one."""
    name, dims = draft.name, draft.dims
    with reported_as(InputError, f"transformers could not build a {kind.__name__}"), no_init_weights():
        decoder = (EncoderDecoder if encoded else Decoder)(kind(config).float().eval())  # weights that are never filled
    if any(part.endswith(".experts") for part, _ in decoder.named_modules()):
        draft.source["args"] = Noted({"experts_implementation": "batched_mm"}, "the one that has no loop over experts")
    context = drafted_length(decoder.positions, USUAL_DECODED if encoded else USUAL_CONTEXT)
    own = decoder.stackings()[0]
    at_once, recent = (max(min(limit, context // 4), 1) for limit in (MOST_AT_ONCE, MOST_RECENT))
    if own.state_size:  # over several tokens, such layers loop in Python
        at_once = 1
    if (beams := files.read("generation_config.json").get("num_beams") or 1) > 1:  # room for two requests
        dims["batch"] = dims["batch"] | {"max": max(dims["batch"]["max"], 2 * beams)}
    dims["new_tokens"] = Noted({"min": 1, "opt": 1, "max": at_once}, "a longer prompt is fed in pieces")
    dims["past"] = Noted(
        {"min": 0, "opt": min(64, context // 2), "max": context - 1}, "bounds the prompt and the new text"
    )
    dims["recent"] = Noted({"min": 0, "opt": recent // 2, "max": recent}, "the part of the cache that a step returns")
    vocabulary = config.get_text_config(decoder=True).vocab_size
    inputs: dict[str, Any] = {
        "input_ids": {"dtype": "int64", "shape": ["batch", "new_tokens"], "range": [0, vocabulary - 1]}
    }
    inputs |= {
        part: {"dtype": "float32", "shape": ["batch", own.heads, part, own.width]} for part in ("past", "recent")
    }
    if decoder.takes_padding:
        padding = {"dtype": "int64", "shape": ["batch", 1], "range": [0, "past"]}
        inputs["padding"] = Noted(padding, "each row's unused positions, so that texts of any length share a step")
    outputs = ["logits", "present"]
    if own.state_size:
        state = {"dtype": "float32", "shape": ["batch", own.state_size]}
        inputs["state"] = Noted(state, "what its recurrent and convolution layers remember")
        outputs.append("next_state")
    if not encoded:
        draft.models[name] = model_block(name, form, inputs, outputs, method=STEP)
        return
    draft.models[f"{name}_encoder"] = model_block(name, form, encoded, ["last_hidden_state"], method="encode")
    states = {"encoder_hidden_states": {"from": f"{name}_encoder.last_hidden_state"}}
    if can_attend_to_states(decoder.model):
        inputs |= states
    else:
        cross = Noted(["cross"], "the cross-attention's keys and values, once for each request")
        draft.models[f"{name}_cross"] = model_block(name, form, states, cross, method="cross")
        inputs["cross"] = {"from": f"{name}_cross.cross"}
    # A mask of audio counts other positions than the encoder gives, so a task could not pad by it.
    if "attention_mask" in encoded and ("input_ids" in encoded or not files.has_processor):
        inputs["attention_mask"] = encoded["attention_mask"]
    draft.models[f"{name}_decoder"] = model_block(name, form, inputs, outputs, method=STEP)
