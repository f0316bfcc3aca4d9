"""Estimates each sub-module's part in the error of a lower precision, from one instrumented run in fp32.

Each product is computed a second time with rounded operands. The gradient then tells how far that moves the outputs.
"""

import collections
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import InputError
from triton_builder.sources.eager.call import Call
from triton_builder.sources.eager.precision import COMPUTE_TYPE, PRODUCTS
from triton_builder.sources.eager.tensors import to_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.spec.schema import Model

LAYERS = re.compile(r"addmm|baddbmm|multi_head_attention_forward|lstm|gru|rnn_\w+")  # beside PRODUCTS
DIRECTIONS = 3  # random ones in the outputs, along which the gradient is taken
MASK_FILL = 1e30


@dataclass
class Sensitivity:
    """By the sub-module in whose own code an operation runs. The outermost has no name."""

    errors: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))  # squared; inf: overflow
    work: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))  # lowered multiply-adds
    total_work: float = 0


def sensitivity_of(call: Call, model: Model, inputs: Arrays, device: str, along: Arrays | None = None) -> Sensitivity:
    """With `along`, only the error in that direction of those outputs counts."""
    probes = _Probes(model, device)
    with reported_as(InputError, "keep_fp32: auto cannot run it with gradients"), torch.enable_grad():
        with probes.hooked(call.module), probes:
            outputs = {name: one for name, one in call(to_tensors(inputs, device)).items() if one.requires_grad}
        # An output such as an argmax has no gradient, and code that works in place may have spoilt it.
        with suppress(RuntimeError):
            for direction in _directions(outputs, along):
                scaled = [step.to(outputs[name]) / _norm(outputs[name]) for name, step in direction.items()]
                torch.autograd.grad([outputs[name] for name in direction], probes.zero, scaled, retain_graph=True)
    found = probes.found
    found.errors = (probes.propagated if any(probes.propagated.values()) else probes.local) | dict.fromkeys(
        probes.overflows, math.inf
    )
    return found


def _directions(outputs: dict[str, Tensor], along: Arrays | None) -> list[dict[str, Tensor]]:
    if not outputs:
        return []
    if along and along.keys() <= outputs.keys():
        return [{name: torch.tensor(array).reshape(outputs[name].shape) for name, array in along.items()}]
    generator = torch.Generator().manual_seed(0)
    return [
        {name: torch.randn(output.shape, generator=generator) for name, output in outputs.items()}
        for _ in range(DIRECTIONS)
    ]


def _norm(tensor: Tensor) -> float:
    return max(float(tensor.detach().nan_to_num(0, 0, 0).norm()), 1e-30)


class _Probes(TorchFunctionMode):
    def __init__(self, model: Model, device: str) -> None:
        super().__init__()
        self._model, self._dtype, self._running = model, COMPUTE_TYPE[model.precision], [""]
        self.zero = torch.zeros((), device=device, requires_grad=True)
        self.found, self.overflows = Sensitivity(), set[str]()
        self.local, self.propagated = (collections.defaultdict[str, float](float) for _ in range(2))

    @contextmanager
    def hooked(self, root: torch.nn.Module) -> Iterator[None]:
        names = {layer: name for name, layer in root.named_modules() if not isinstance(layer, torch.jit.ScriptModule)}

        def enter(layer: torch.nn.Module, arguments: Any) -> Any:
            self._running.append(names[layer])
            if self._model.is_quantized or not list(layer.parameters(recurse=False)):
                return None
            return tree_map_only(_is_float, lambda one: self._probed(one, self._rounded(one.detach())), arguments)

        def leave(*_: object) -> None:
            self._running.pop()

        with ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(leave))
            yield

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs := kwargs or {})), getattr(func, "__name__", "")
        first = result[0] if isinstance(result, tuple) and result else result
        if not _is_float(first) or not first.numel():
            return result
        operands = list(filter(_is_float, tree_leaves((args, kwargs))))
        if not (PRODUCTS.fullmatch(name) or LAYERS.fullmatch(name)):
            if operands and self._overflows(first) and not any(map(self._overflows, operands)):
                self.overflows.add(self._running[-1])
            return result
        self.found.total_work += (work := _multiply_adds(name, operands, first))
        if not self._lowers(name, operands):
            return result
        self.found.work[self._running[-1]] += work
        with torch.no_grad():
            low_args, low_kwargs = tree_map_only(_is_float, lambda one: self._operand(name, one), (args, kwargs))
            low = tree_leaves(func(*low_args, **low_kwargs))[0]
        probed = self._probed(first, low if self._model.is_quantized else self._rounded(low))
        return (probed, *result[1:]) if isinstance(result, tuple) else probed

    def _lowers(self, name: str, operands: list[Tensor]) -> bool:
        """8 bits apply to products with weights. Of those, only calibrated int8 takes convolutions."""
        if not self._model.is_quantized:
            return True
        if "conv" in name:
            return self._model.precision == "int8" and self._model.is_calibrated and "transpose" not in name
        return not re.match("lstm|gru|rnn|einsum", name) and any(map(_is_weight, operands))

    def _operand(self, name: str, tensor: Tensor) -> Tensor:
        if not self._model.is_quantized:
            return self._rounded(tensor)
        if tensor.dim() < 2:
            return tensor
        size, rest = tensor.abs(), list(range(1, tensor.dim()))
        if _is_weight(tensor):
            peak = size.amax(0 if re.search("mm|matmul", name) else rest, keepdim=True)
        elif not self._model.is_calibrated:
            peak = size.amax(-1, keepdim=True)
        else:  # smoothing moves half of each channel's peak into the weights
            peak = size.max() if "conv" in name else (size.flatten(0, -2).amax(0) * size.max()).sqrt()
        if self._model.precision == "int8":
            step = peak.clamp(min=1e-30) / torch.iinfo(torch.int8).max
            return step * (tensor / step).round()
        largest = torch.finfo(torch.float8_e4m3fn).max
        step = peak.clamp(min=1e-30) / largest
        return step * (tensor / step).clamp(-largest, largest).to(torch.float8_e4m3fn).to(tensor)

    def _rounded(self, tensor: Tensor) -> Tensor:
        if self._overflows(tensor):
            self.overflows.add(self._running[-1])
            return tensor
        return tensor.to(self._dtype).to(tensor.dtype)

    def _overflows(self, tensor: Tensor) -> bool:
        if self._dtype != torch.float16 or not tensor.numel():
            return False
        largest, (low, high) = torch.finfo(self._dtype).max, torch.aminmax(tensor.detach())
        if -largest <= low and high <= largest:  # the usual answer, in one pass and with no copy
            return False
        size = tensor.detach().abs()
        return bool(((size > largest) & (size < MASK_FILL)).any())

    def _probed(self, exact: Tensor, low: Tensor) -> Tensor:
        """Returns `exact`, with a hook that weighs its difference from `low` by the gradient."""
        name, difference, probed = self._running[-1], (low - exact.detach()).nan_to_num(0, 0, 0), exact + self.zero
        self.local[name] += (_norm(difference) / _norm(exact)) ** 2

        def weigh(gradient: Tensor) -> None:
            # The rounding of a weight adds up over all positions, and that of an activation does not.
            effect = (gradient * difference).nan_to_num(0, 0, 0).double()
            self.propagated[name] += float(effect.sum() ** 2 + (effect**2).sum())

        if probed.requires_grad:
            probed.register_hook(weigh)
        return probed


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.dim() > 1


def _multiply_adds(name: str, operands: list[Tensor], result: Tensor) -> int:
    if "conv" in name:
        return (operands[0] if "transpose" in name else result).numel() * math.prod(operands[1].shape[1:])
    if name == "scaled_dot_product_attention":
        return (operands[0].numel() + result.numel()) * operands[1].shape[-2]
    if re.search("linear|mm|matmul", name):
        left = operands[1 if "add" in name else 0]  # addmm takes its bias first
        return result.numel() * left.shape[-1]
    # A recurrent or an attention layer applies each weight to each row.
    weights = sum(one.numel() for one in operands if _is_weight(one))
    if weights:
        return math.prod(operands[0].shape[:-1]) * weights
    return max(one.numel() for one in (*operands, result))
