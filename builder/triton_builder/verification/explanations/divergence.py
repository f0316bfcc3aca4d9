"""Finds the first sub-module whose output diverges from that of eager fp32."""

import collections
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.utils._pytree import tree_leaves

from triton_builder.core.cases import Array, Arrays
from triton_builder.sources.eager.call import Call
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.verification.judging import Mismatch, Standard, compare
from triton_builder.verification.measures.whole import relative_error

SUDDEN = 10  # rounding alone does not multiply an error so much in one sub-module
Taps = dict[tuple[str, int], Array]  # by sub-module and count of its tensors so far, in the order of finishing


@contextmanager
def _tapped(module: torch.nn.Module) -> Iterator[dict[tuple[str, int], torch.Tensor]]:
    taps: dict[tuple[str, int], torch.Tensor] = {}
    names = {
        layer: name for name, layer in module.named_modules() if name and not isinstance(layer, torch.jit.ScriptModule)
    }
    counts: collections.Counter[str] = collections.Counter()

    def tap(layer: torch.nn.Module, _: object, result: object) -> None:
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                counts[names[layer]] += 1
                taps[names[layer], counts[names[layer]]] = leaf.float().clone()

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(tap))
        yield taps


def eager_taps(call: Call, inputs: Arrays, device: str) -> Taps:
    with _tapped(call.module) as taps:
        call(to_tensors(inputs, device))
    return to_arrays(taps)


def traced_taps(call: Call, example: Arrays, inputs: Arrays, device: str) -> Taps:
    """Returns each sub-module's outputs for `inputs`, in a trace that was made with `example`."""
    with _tapped(call.module) as taps:

        def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            call(dict(zip(example, tensors, strict=True)))
            return *taps.values(), tensors[0]

        traced = torch.jit.trace(run, tuple(to_tensors(example, device).values()), check_trace=False)
    return to_arrays(dict(zip(taps, traced(*to_tensors(inputs, device).values()), strict=False)))


def first_divergence(got: Taps, expected: Taps, tolerance: float) -> str | None:
    for key, want in expected.items():
        try:
            compare({key[0]: got[key]} if key in got else {}, {key[0]: want}, Standard(tolerance))
        except Mismatch:
            return key[0]
    return None


def sudden_divergence(got: Taps, expected: Taps, rounding: float) -> str | None:
    """Returns the first sub-module whose error is far above `rounding`, and above that of all before it."""
    worst = rounding
    for key, want in expected.items():
        if key in got and got[key].shape == want.shape:
            error = relative_error(got[key], want)
            if error > SUDDEN * worst:
                return key[0]
            worst = max(worst, error)
    return None
