"""A copy of a module that computes in reduced precision."""

import copy
import fnmatch
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from triton_builder.errors import InputError, suggest

COMPUTE_TYPE = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.float32}
PRODUCTS = re.compile(r"linear|conv(_transpose)?\dd|_*matmul_*|b?mm|einsum|scaled_dot_product_attention")


def cast(values: Any, dtype: torch.dtype) -> Any:
    """Floats take the dtype, except that fp32 leaves a double-precision model's inputs alone."""

    def one(tensor: torch.Tensor) -> torch.Tensor:
        stays = tensor.dtype == dtype or (tensor.dtype, dtype) == (torch.float64, torch.float32)
        return tensor.to(dtype) if tensor.is_floating_point() and not stays else tensor

    return tree_map_only(torch.Tensor, one, values)


class MatchedOperands(TorchFunctionMode):
    """Code such as F.linear(x.float(), weight) meets an fp32 tensor with a narrow one, which torch would refuse."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if PRODUCTS.fullmatch(getattr(func, "__name__", "")):
            dtypes = {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
            if {self._dtype, torch.float32} <= dtypes:
                args, kwargs = cast((args, kwargs), self._dtype)
        return func(*args, **kwargs or {})


def narrowed(module: torch.nn.Module, dtype: torch.dtype, keep_fp32: Sequence[str], *, hooks: bool) -> torch.nn.Module:
    module = copy.deepcopy(module)
    kept = _matching(module, keep_fp32)
    wide = {id(tensor) for layer in kept for tensor in (*layer.parameters(), *layer.buffers())}
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point() and id(tensor) not in wide:
            tensor.data = tensor.data.to(dtype)
    inside_kept = {inner for layer in kept for inner in layer.modules()}
    for layer in module.modules() if hooks else ():
        if layer in kept:
            layer.register_forward_pre_hook(lambda _, *given: cast(given, torch.float32), with_kwargs=True)
            layer.register_forward_hook(lambda _, __, result: cast(result, dtype))
        elif layer._parameters and layer not in inside_kept and not isinstance(layer, torch.jit.ScriptModule):
            # Code such as `image.float() / 255` makes fp32 tensors, which a half-precision layer would refuse.
            layer.register_forward_pre_hook(lambda _, arguments: cast(arguments, dtype))
    return module


def _matching(module: torch.nn.Module, patterns: Sequence[str]) -> list[torch.nn.Module]:
    """The outermost sub-modules that the patterns name."""
    layers = {name: layer for name, layer in module.named_modules() if name}
    names = set()
    for pattern in patterns:
        if not (found := fnmatch.filter(layers, pattern)):
            raise InputError(f"keep_fp32: there is no sub-module '{pattern}'; {suggest(pattern, layers)}")
        names.update(found)
    return [layers[name] for name in names if not any(name.startswith(f"{outer}.") for outer in names)]
