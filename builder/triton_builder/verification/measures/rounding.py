"""Finds how far rounding moves PyTorch's own answer, by running it again with noise in the last bits.

No runtime can be held to less. A constant row has no variance to normalize by, equal scores have no order, and a
channel that is almost dead is mostly rounding error.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from triton_builder.core.cases import Array, Arrays, Case, at_least_1d
from triton_builder.core.errors import InputError
from triton_builder.sources.reference import ModelReference

# Each runtime adds these up in its own order, or approximates them in its own way.
SUMS = re.compile(r"conv|linear|matmul|mm$|einsum|sum|mean|^(var|std)|norm|softmax|attention|stft|fft|pool|interpolate")
CELLS = re.compile(r"^(lstm|gru|rnn_\w+|grid_sample|exp|sigmoid|tanh|gelu|erf|sin|cos)$")
# These are approximated to within an absolute error, which is a large relative one where they are near zero.
APPROXIMATED = {"sigmoid", "tanh", "erf", "gelu", "silu"}
APPROXIMATION_ERROR = 2**-23
SORTS = re.compile(r"sort$|topk")
DRAWS = 12  # a tie may break the same way several times by chance
SMALLEST_INEXACT_INTEGER = 2**24


@dataclass
class _Draws:
    """The runs of one case with noise of one size."""

    exact: Arrays
    noise: "_Noise"
    moved: Arrays = field(default_factory=dict)  # how far each element has moved at most
    count: int = 0


class Rounding:
    def __init__(self, reference: ModelReference) -> None:
        self._reference = reference
        self._case: Case | None = None
        self._draws: dict[float, _Draws] = {}  # of that case, by the size of the noise

    @property
    def sees_inside(self) -> bool:
        """False for a TorchScript or ONNX file, where the noise reaches only the inputs."""
        return not self._reference.is_program

    def movements(self, case: Case, output: str, size: float, *, in_inputs: bool) -> Iterator[Array]:
        """Yields how far noise of this relative size has moved each element so far, after each further run."""
        if case is not self._case:
            self._case, self._draws = case, {}
        try:
            if size not in self._draws:
                self._draws[size] = _Draws(self._run(case, case.inputs, _Noise(0)), _Noise(size))
            draws = self._draws[size]
            if draws.exact[output].shape != np.atleast_1d(case.outputs[output]).shape:
                return
            if draws.count:
                yield draws.moved[output]
            while draws.count < DRAWS:
                self._draw(case, draws, in_inputs=in_inputs or not self.sees_inside)
                yield draws.moved[output]
        except InputError:  # the model refuses the noisy values, which shows no rounding
            return

    def _draw(self, case: Case, draws: _Draws, *, in_inputs: bool) -> None:
        inputs = {name: draws.noise.added_to(array) for name, array in case.inputs.items()} if in_inputs else None
        noisy = self._run(case, inputs or case.inputs, draws.noise)
        for name, exact in draws.exact.items():
            moved = draws.moved.setdefault(name, np.zeros(exact.shape, np.float32))
            if noisy[name].shape != exact.shape:
                continue
            with np.errstate(invalid="ignore"):  # where both are infinite
                distance = _distance(noisy[name], exact)
            np.maximum(moved, np.nan_to_num(distance.astype(np.float32), nan=0, posinf=0), out=moved)
        draws.count += 1

    def _run(self, case: Case, inputs: Arrays, noise: "_Noise") -> Arrays:
        with noise:
            return at_least_1d(self._reference.run(inputs, case.sizes))


def _distance(one: Array, other: Array) -> Array:
    if one.dtype.kind == "O":
        return np.asarray(one != other)
    return np.asarray(np.abs(np.subtract(one, other, dtype=np.result_type(one, np.float32))))


class _Noise(TorchFunctionMode):
    """Perturbs the operands of sums, where zeros stay zeros, and breaks the ties of sorts."""

    def __init__(self, size: float) -> None:
        super().__init__()
        self._size = size
        self._generator = torch.Generator().manual_seed(0)

    def added_to(self, array: Array) -> Array:
        if array.dtype.kind != "f":
            return array
        factors = 1 + self._size * torch.randn(array.shape, generator=self._generator).numpy()
        return np.asarray(array * factors, array.dtype)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        first = args[0] if args else None
        if self._size and isinstance(first, torch.Tensor) and first.is_floating_point() and not name.endswith("_"):
            if SORTS.search(name) and not kwargs.get("stable"):
                args = (first + (first.abs() + 1e-20) * self._like(first, self._size), *args[1:])
            elif CELLS.search(name) or (SUMS.search(name) and not _is_count(name, first)):
                args = (first * (1 + self._like(first, self._size)), *args[1:])
        result = func(*args, **kwargs)
        if self._size and name in APPROXIMATED and not kwargs.get("inplace"):
            return result + self._like(result, APPROXIMATION_ERROR)
        return result

    def _like(self, tensor: torch.Tensor, size: float) -> torch.Tensor:
        return (size * torch.randn(tensor.shape, generator=self._generator)).to(tensor)


def _is_count(name: str, operand: torch.Tensor) -> bool:
    """Whole numbers add up exactly in any order, so a length that is one off is no rounding."""
    if name not in ("sum", "cumsum") or not operand.numel():
        return False
    return bool((operand == operand.round()).all() and operand.abs().sum() < SMALLEST_INEXACT_INTEGER)
