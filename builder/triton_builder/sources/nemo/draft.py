"""Drafts a spec for a NeMo model's subnets from its neural types and its own input examples."""

from typing import Any

import torch
from nemo.core.neural_types import AxisKind, LabelsType, LengthsType

from triton_builder.core.contract import BATCH
from triton_builder.sources.drafting.draft import BATCH_SIZES, Block, Draft, Noted, model_block
from triton_builder.sources.nemo.model import WHOLE, Subnet, Subnets

# By the tensor whose time axis it is.
TIME_DIMS = {
    "encoder_outputs": ("steps", Noted({"min": 1, "opt": 1, "max": 16}, "greedy decoding sends one at a time")),
    "targets": ("labels", {"min": 1, "opt": 1, "max": 16}),
}
CACHES = {
    "cache_last_channel": "cache_last_channel_next",
    "cache_last_time": "cache_last_time_next",
    "cache_last_channel_len": "cache_last_channel_next_len",
}
FRAMES = "frames", Noted({"min": 16, "opt": 256, "max": 2000}, "of features: usually 100 a second")
SAMPLES = "samples", {"min": 1600, "opt": 32_000, "max": 160_000}


def draft(loaded: Subnets, source: Block, name: str, form: str) -> Draft:
    dims, models = Block(batch=BATCH_SIZES), Block()
    for part, subnet in loaded.subnets.items():
        inputs = _inputs(subnet, dims)
        keys: dict[str, Any] = {} if part == WHOLE else {"module": part}
        if axes := _batch_axes(subnet):
            keys["batch_axis"] = Noted(axes, "clients send and get these with the batch first")
        block = model_block(name, form, inputs, subnet.output_names, **keys)
        if state := {cache: output for cache, output in CACHES.items() if cache in inputs}:
            block["state"] = Noted(state, "Triton keeps these for each stream; remove it to have clients carry them")
        models[name if part == WHOLE else f"{name}_{part}"] = block
    return Draft(name, source, dims, models)


def _inputs(subnet: Subnet, dims: Block) -> dict[str, Any]:
    types, streams = subnet.part.input_module.input_types_for_export, "cache_last_channel" in subnet.input_names
    inputs: dict[str, Any] = {}
    longest: int | str = 1  # the last time axis so far, which a length refers to
    for name, example in zip(subnet.input_names, subnet.example, strict=True):
        shape: list[int | str] = list(example.shape)
        for index, axis in enumerate(types[name].axes):
            if axis.kind == AxisKind.Batch:
                shape[index] = BATCH
            elif axis.kind == AxisKind.Time and name != "cache_last_time":
                if not streams:  # a stream's chunks and caches have the sizes that it was trained with
                    shape[index], sizes = TIME_DIMS.get(name, FRAMES if len(shape) == 3 else SAMPLES)
                    dims[str(shape[index])] = sizes
                longest = shape[index]
        inputs[name] = {"dtype": str(example.dtype).removeprefix("torch."), "shape": shape}
        if isinstance(types[name].elements_type, LengthsType):
            inputs[name]["range"] = [0 if name.startswith("cache") else 1, longest]
        elif isinstance(types[name].elements_type, LabelsType):
            table = next(layer for layer in subnet.modules() if isinstance(layer, torch.nn.Embedding))
            inputs[name]["range"] = [0, table.num_embeddings - 1]
    return inputs


def _batch_axes(subnet: Subnet) -> dict[str, int]:
    part = subnet.part
    types = dict(part.input_module.input_types_for_export) | dict(part.output_module.output_types_for_export)
    kinds = {
        name: [axis.kind for axis in types[name].axes]
        for name in (*subnet.input_names, *subnet.output_names)
        if name in types
    }
    return {name: axes.index(AxisKind.Batch) for name, axes in kinds.items() if AxisKind.Batch in axes[1:]}
