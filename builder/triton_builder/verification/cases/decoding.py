"""Runs a decoder with a key-value cache over whole texts, against PyTorch without the cache."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from triton_builder.core.cases import Array, Arrays, Case
from triton_builder.core.contract import BATCH, Sizes, corners
from triton_builder.core.errors import CheckError, InputError
from triton_builder.sources.eager.decoding import CachedDecoder
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.reference import ModelReference
from triton_builder.spec.decoders import Limits, limits_of
from triton_builder.spec.schema import STEP
from triton_builder.verification.cases.suites import Rollout

SHORT_PROMPT, STEPS, LAST_STEPS, ROWS = 3, 40, 8, 3
DRAW = 1000
FIX = "Use a higher precision, or keep_fp32: auto. If only padded rows are wrong, remove the input 'padding'."


def is_cached_decoder(reference: ModelReference) -> bool:
    return reference.model.method == STEP and isinstance(reference.call.module, CachedDecoder)


def texts_of(reference: ModelReference) -> list[Rollout]:
    """Returns a short prompt, one that nearly fills the cache, and a batch of different lengths."""
    limits = limits_of(reference.project, reference.name)
    decoder = reference.call.module
    assert isinstance(decoder, CachedDecoder)
    decoder.require_context(limits.context)
    short, rows = min(SHORT_PROMPT, limits.tokens), min(ROWS, limits.batch)
    chunks, rest = divmod(max(limits.longest_checked - LAST_STEPS, 1), limits.tokens)
    long = [limits.tokens] * chunks + [rest] * bool(rest) + [1] * LAST_STEPS
    shifts = [min(row, limits.tokens - 1) if limits.takes_padding else 0 for row in range(rows)]
    return [
        _rollout(reference, limits, "a short prompt", [short] + [1] * STEPS, [0]),
        _rollout(reference, limits, "a long prompt", long, [0]),
        _rollout(reference, limits, "a batch of prompts", [limits.tokens] + [1] * LAST_STEPS, shifts),
    ]


def _rollout(reference: ModelReference, limits: Limits, why: str, chunks: list[int], shifts: list[int]) -> Rollout:
    """After the first chunk each row loses its last `shifts` tokens, and is padded at its start instead."""
    ends = [end for end in itertools.accumulate(chunks) if end <= limits.context]
    sizes = corners(reference.dims)[1] | {BATCH: len(shifts)}
    given = reference.inputs_at(sizes, DRAW)
    low, high = reference.model.inputs["input_ids"].range_at(sizes) or (0, 1)
    generator = np.random.default_rng([reference.project.spec.seed, len(chunks)])
    ids = generator.integers(int(low), int(high), [len(shifts), ends[-1]], given["input_ids"].dtype, endpoint=True)
    expected = _uncached(reference, sizes, given, ids, ends, shifts)
    empty, steps = given["past"][:, :, :0], []
    for step, (first, end) in enumerate(itertools.pairwise([0, *ends])):
        inputs = {name: array for name, array in given.items() if name not in ("past", "recent", "state")}
        inputs["input_ids"] = ids[:, first:end].copy()
        if limits.takes_padding:
            inputs["padding"] = np.array(shifts if step else [0] * len(shifts), given["padding"].dtype)[:, None]
        steps.append(Case({BATCH: len(shifts), "position": end}, inputs, {"logits": expected[:, step]}, step=step))

    def carry(step: int, inputs: Arrays, outputs: Arrays) -> Arrays:
        past, recent = inputs["past"], outputs["present"]
        if step == 0:
            recent = np.stack([np.roll(row, shift, 1) for row, shift in zip(recent, shifts, strict=True)])
        if step == 0 or recent.shape[2] > limits.recent:
            past, recent = np.concatenate([past, recent], 2), empty
        return {"past": past, "recent": recent} | ({"state": outputs["next_state"]} if limits.state else {})

    start = {"past": empty, "recent": empty} | ({"state": np.zeros_like(given["state"])} if limits.state else {})
    return Rollout(f"{why} with the cache", sizes, start, steps, carry, FIX)


def _uncached(
    reference: ModelReference, sizes: Sizes, given: Arrays, ids: Array, ends: Sequence[int], shifts: Sequence[int]
) -> Array:
    """Returns each row's logits at the end of each chunk, from one run of that row alone."""
    decoder = reference.call.module
    encoded = {name: array for name, array in given.items() if name in ("encoder_hidden_states", "attention_mask")}
    assert isinstance(decoder, CachedDecoder)
    if "cross" in given:
        if "cross" not in reference.model.links:
            raise InputError("'cross' must come from the model that computes it", "Declare it as {from: MODEL.OUTPUT}.")
        encoded |= reference.reference.case(reference.model.links["cross"][0], sizes, DRAW).inputs

    def logits(row: int, tokens: Array, places: Sequence[int]) -> Array:
        inputs = {name: array[row : row + 1] for name, array in encoded.items()} | {"input_ids": tokens[None]}
        with reported_as(CheckError, f"PyTorch itself fails on {len(tokens)} tokens"), torch.no_grad():
            every_position = decoder.uncached_logits(**to_tensors(inputs, reference.device))
            return to_arrays({"logits": every_position[0, list(places)]})["logits"]

    rows = []
    for row, shift in enumerate(shifts):
        first = logits(row, ids[row, : ends[0]], [-1])
        kept = np.delete(ids[row], range(ends[0] - shift, ends[0]))
        rows.append(np.concatenate([first, logits(row, kept, [end - shift - 1 for end in ends[1:]])]))
    return np.stack(rows)
