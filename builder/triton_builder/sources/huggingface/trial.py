"""Runs a transformers model with random weights, to find the inputs and the sizes that it accepts."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from triton_builder.core.errors import InputError
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.huggingface.encoder import OWN_FACTORY
from triton_builder.sources.huggingface.layouts import Layout

STEPS = (1, 2, 4, 8, 16, 32, 64)
INTERNAL = re.compile(
    r"hidden_state|attentions|^(past_key|intermediate|enc_|encoder_|decoder_|init_|auxiliary)|_input$|^loss"
)
Method = Callable[..., Mapping[str, Any]]


def first_that_runs(method: Method, layouts: Iterable[Layout], what: str) -> tuple[Layout, Mapping[str, Any]]:
    """Returns the layout with its dims narrowed to sizes that run, and the outputs at its usual sizes."""
    failures = []
    for layout in layouts:
        try:
            outputs = _run(method, layout, {})
        except InputError as failure:
            failures.append(f"with {' and '.join(layout.inputs)}, {failure.message}")
        else:
            return dataclasses.replace(
                layout, dims={dim: _accepted(method, layout, dim) for dim in layout.dims}
            ), outputs
    raise InputError(
        f"{what} does not run {failures[0]}"
        if failures
        else f"the inputs of {what} are not texts, images, video, audio or time series",
        OWN_FACTORY,
    )


def served_outputs(outputs: Mapping[str, Any]) -> list[str]:
    """Returns the model's answers: the tensors before its first internal one, or else its last hidden state."""
    names = [name for name, value in outputs.items() if isinstance(value, torch.Tensor) and value.dim()]
    return list(itertools.takewhile(lambda name: not INTERNAL.search(name), names)) or names[:1]


def _run(method: Method, layout: Layout, changes: Mapping[str, int]) -> Mapping[str, Any]:
    sizes, inputs = {"batch": 1} | {dim: own["opt"] for dim, own in layout.dims.items()} | dict(changes), {}
    for name, tensor in ((name, noted.value) for name, noted in layout.inputs.items()):
        shape = [sizes.get(axis, axis) for axis in tensor["shape"]]
        highest = tensor.get("range", [0, 1])[1]
        inputs[name] = torch.randn(shape) if tensor["dtype"] == "float32" else torch.full(shape, min(highest, 3))
    with reported_as(InputError, "it fails"), torch.no_grad():
        return method(**inputs)


def _accepted(method: Method, layout: Layout, dim: str) -> dict[str, int]:
    def runs(*sizes: int) -> bool:
        try:
            return all(_run(method, layout, {dim: size}) is not None for size in sizes)
        except InputError:
            return False

    own = layout.dims[dim]
    usual, steps = own["opt"], [step * own.get("step", 1) for step in STEPS]
    step = next((step for step in steps if usual - step >= own["min"] and runs(usual - step)), None) or steps[0]
    lowest = own["min"] + (usual - own["min"]) % step
    least = next(size for size in (*_doubling(lowest, usual, step), usual) if size == usual or runs(size, size + step))
    highest = own["max"] - (own["max"] - usual) % step
    # A table of positions may keep its first two rows for padding, as in RoBERTa.
    tops = [highest, highest - step, highest - 2 * step, *reversed(_doubling(usual, highest, step))]
    most = next((size for size in tops if size > usual and runs(size)), usual)
    return {"min": least, "opt": usual, "max": most} | ({"step": step} if step > 1 and least < most else {})


def _doubling(start: int, end: int, step: int) -> list[int]:
    """Returns sizes from `start` to below `end`, in steps that grow."""
    gaps = (0, *(step * 2**power for power in range(24)))
    return [start + gap for gap in gaps if start + gap < end and (not gap or 2 * gap >= start)]
