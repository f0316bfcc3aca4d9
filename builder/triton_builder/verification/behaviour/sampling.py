"""Checks a model that samples: on the same noise as PyTorch, and then for fresh noise of its own."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from triton_builder.core.cases import Array, Arrays, Case
from triton_builder.core.contract import describe
from triton_builder.core.errors import CheckError
from triton_builder.core.runner import Runner
from triton_builder.sources.eager.noise import FixedNoise
from triton_builder.sources.reference import ModelReference
from triton_builder.verification.behaviour.repetition import REPEAT_TOLERANCE
from triton_builder.verification.checking import infer
from triton_builder.verification.judging import Mismatch, Standard, compare

OTHER_SEEDS = (1, 2, 3)
FRESH_RUNS = 8
NOTE = (
    "It samples, so it was compared with its source on the same noise. On a server each request gets fresh noise, "
    "and only dtype, rank and finite values can be checked in: {}."
)


class WithFixedNoise(Runner):
    """Runs an artifact that draws its noise through torch."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def infer(self, inputs: Arrays) -> Arrays:
        with FixedNoise():
            return self._runner.infer(inputs)


def random_outputs(reference: ModelReference, run: Callable[[], Arrays]) -> list[str]:
    """Returns the outputs that follow noise. All that are not floats count, since an argmax may seldom change."""
    if not reference.samples:
        return []
    outputs, varying = run(), set[str]()
    for seed in OTHER_SEEDS:
        with reference.reference.other_noise(seed):
            varying |= _changed(run(), outputs)
    return [name for name, array in outputs.items() if name in varying or array.dtype.kind != "f"]


def require_fresh_noise(runners: Sequence[Runner], case: Case, random: Sequence[str], standard: Standard) -> None:
    """Runs the files that are served. They must vary where PyTorch does, and agree with it elsewhere."""
    served = case.served()
    run = functools.partial(infer, runners, served.inputs)
    floats = {name for name in random if case.outputs[name].dtype.kind == "f"}
    first, varied = run(), set[str]()
    try:
        compare(first, served.outputs, Standard(standard.limit, standard.scales, random=random))
    except Mismatch as mismatch:
        raise CheckError(f"with noise of its own, at {describe(case.sizes)}: {mismatch}") from None
    for _ in range(FRESH_RUNS):
        if floats <= (varied := varied | {name for name, array in run().items() if _differ(array, first[name])}):
            return
    raise CheckError(
        f"the export froze the noise in output '{min(floats - varied)}', which PyTorch draws afresh",
        "Try another format, or make the noise an input.",
    )


def _changed(outputs: Arrays, before: Arrays) -> set[str]:
    changed = set()
    for name, array in before.items():
        try:
            compare(outputs, {name: array}, Standard(REPEAT_TOLERANCE))
        except Mismatch:
            changed.add(name)
    return changed


def _differ(one: Array, other: Array) -> bool:
    return not np.array_equal(one, other)
