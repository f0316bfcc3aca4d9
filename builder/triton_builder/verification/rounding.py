"""Tells a wrong answer from one that rounding decides.

Special values are often ill-conditioned: a constant row has no variance to normalize by, and equal scores have no
order. Two right implementations then disagree.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from triton_builder.core.cases import SPECIAL, Case
from triton_builder.core.contract import Precision
from triton_builder.core.errors import InputError
from triton_builder.core.evidence import Check, LeftOut
from triton_builder.core.runner import Runner
from triton_builder.sources.eager.precision import COMPUTE_TYPE
from triton_builder.sources.reference import ModelReference
from triton_builder.verification.artifact import WrongAnswer, check_or_leave_out
from triton_builder.verification.compare import Mismatch, compare
from triton_builder.verification.tolerance import Tolerance

# Each runtime adds these up in its own order.
SUMS = re.compile(r"conv|linear|matmul|mm$|einsum|sum|mean|^(var|std)|norm|softmax|attention|stft|fft|pool|interpolate")
SORTS = re.compile(r"sort$|topk")
ULPS = 2
DRAWS = 4  # a tie may break the same way by chance
LEEWAY = 10  # noise gives only the order of magnitude


def check_unusual(
    reference: ModelReference, runners: Sequence[Runner], cases: Sequence[Case], tolerance: Tolerance
) -> tuple[list[Check], list[LeftOut]]:
    """Checks special or recorded cases. One that rounding decides proves nothing either way, so it is left out."""

    def is_excused(wrong: WrongAnswer) -> bool:
        # A lower precision that hurts real requests is a fault.
        precision = "fp32" if wrong.case.is_recorded else reference.model.precision
        return is_rounding(reference, wrong.case, wrong.mismatch, tolerance, precision)

    return check_or_leave_out(runners, cases, tolerance, is_excused)


def note_on(left_out: Sequence[LeftOut], precision: Precision) -> list[str]:
    """Tells the user of cases that only fp32 could get right. In fp32 they are ties, which no runtime can settle."""
    if not left_out or precision == "fp32":
        return []
    worst = max(left_out, key=lambda one: one.error)
    return [
        f"{precision} rounding takes {len(left_out)} cases beyond the tolerance, by up to {worst.error:.2g} for "
        f"{worst.why.removeprefix(SPECIAL)}. PyTorch is about as sensitive there. Check it on recorded requests."
    ]


def is_rounding(
    reference: ModelReference, case: Case, mismatch: Mismatch, tolerance: Tolerance, precision: Precision
) -> bool:
    """Whether noise in the last bits moves PyTorch's own answer about as far as the mismatch."""
    if mismatch.error is None or reference.is_program:
        return False
    noise = _Noise(ULPS * torch.finfo(COMPUTE_TYPE[precision]).eps / 2)
    floors = None if case.is_recorded else tolerance.magnitudes
    try:
        for _ in range(DRAWS):
            with noise:
                outputs = reference.run(case.inputs, case.sizes)
            compare(outputs, case.outputs, mismatch.error / LEEWAY, floors=floors)
    except Mismatch as moved:
        return moved.is_numeric
    except InputError:
        return False
    return False


class _Noise(TorchFunctionMode):
    """Perturbs the operands of sums, where zeros stay zeros, and breaks the ties of sorts."""

    def __init__(self, size: float) -> None:
        super().__init__()
        self._size, self._generator = size, torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if isinstance(first, torch.Tensor) and first.is_floating_point() and not name.endswith("_"):
            if SORTS.search(name):
                args = (first + (first.abs() + 1e-20) * self._like(first), *args[1:])
            elif SUMS.search(name):
                args = (first + first * self._like(first), *args[1:])
        return func(*args, **kwargs or {})

    def _like(self, tensor: torch.Tensor) -> torch.Tensor:
        return (self._size * torch.randn(tensor.shape, generator=self._generator)).to(tensor)
