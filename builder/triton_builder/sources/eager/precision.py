"""Makes a copy of a module that computes in reduced precision."""

import copy
import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from triton_builder.core.errors import InputError, suggest

COMPUTE_TYPE = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
COMPUTE_TYPE |= dict.fromkeys(("int8", "fp8"), torch.float32)  # these are applied to the exported graph
PRODUCTS = re.compile(r"linear|conv(_transpose)?\dd|_*matmul_*|b?mm|einsum|scaled_dot_product_attention")


def cast(values: Any, dtype: torch.dtype) -> Any:
    """Casts floating-point tensors to the dtype. A cast to fp32 leaves a double-precision model's inputs alone."""

    def one(tensor: torch.Tensor) -> torch.Tensor:
        stays = tensor.dtype == dtype or (tensor.dtype, dtype) == (torch.float64, torch.float32)
        return tensor.to(dtype) if tensor.is_floating_point() and not stays else tensor

    return tree_map_only(torch.Tensor, one, values)


class Islands:
    """Counts the fp32 sub-modules that are running, where their results stay in fp32 and so spread beyond them."""

    depth = 0

    def enter(self, *_: object) -> None:
        self.depth += 1

    def leave(self, *_: object) -> None:
        self.depth -= 1


class MatchedOperands(TorchFunctionMode):
    """Casts fp32 operands down in mixed products such as F.linear(x.float(), weight), which torch would refuse."""

    def __init__(self, dtype: torch.dtype, islands: Islands | None) -> None:
        super().__init__()
        self._dtype, self._islands = dtype, islands

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if PRODUCTS.fullmatch(getattr(func, "__name__", "")):
            dtypes = {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
            if {self._dtype, torch.float32} <= dtypes or (self._islands and not self._islands.depth):
                args, kwargs = cast((args, kwargs), self._dtype)
        return func(*args, **kwargs or {})


def narrowed(
    module: torch.nn.Module, dtype: torch.dtype, keep_fp32: Sequence[str], islands: Islands | None, *, hooks: bool
) -> torch.nn.Module:
    module = copy.deepcopy(module)
    kept = matching(module, keep_fp32)
    wide = {id(tensor) for layer in kept for tensor in (*layer.parameters(), *layer.buffers())}
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point() and id(tensor) not in wide:
            tensor.data = tensor.data.to(dtype)
    inside_kept = {inner for layer in kept for inner in layer.modules()}
    for layer in module.modules() if hooks else ():
        if layer in kept:
            layer.register_forward_pre_hook(lambda _, *given: cast(given, torch.float32), with_kwargs=True)
            if islands:
                layer.register_forward_pre_hook(islands.enter)
            layer.register_forward_hook(islands.leave if islands else lambda _, __, result: cast(result, dtype))
        elif (
            list(layer.parameters(recurse=False))
            and layer not in inside_kept
            and not isinstance(layer, torch.jit.ScriptModule)
        ):
            # Code such as `image.float() / 255` makes fp32 tensors, which a half-precision layer would refuse.
            layer.register_forward_pre_hook(lambda _, arguments: cast(arguments, dtype))
    return module


def sub_modules(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: layer for name, layer in module.named_modules(remove_duplicate=False) if name}


def require_used(module: torch.nn.Module, keep_fp32: Sequence[str], runs: Iterable[Callable[[], object]]) -> None:
    """Refuses a pattern whose sub-modules take no part in any of the runs."""
    idle = {pattern: matching(module, [pattern]) for pattern in keep_fp32}
    for run in runs if idle else ():
        with _Usage() as usage, ExitStack() as hooks:
            for layer in {layer for layers in idle.values() for layer in layers}:
                hooks.enter_context(layer.register_forward_pre_hook(lambda called, _: usage.seen.add(id(called))))
            run()
        idle = {pattern: layers for pattern, layers in idle.items() if not any(map(usage.includes, layers))}
        if not idle:
            return
    if idle:
        raise InputError(f"keep_fp32: '{next(iter(idle))}' has no effect, since this model never runs it", "Remove it.")


class _Usage(TorchFunctionMode):
    """Records the operands of every operation, since code may read a layer's weight without calling the layer."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})

    def includes(self, layer: torch.nn.Module) -> bool:
        return any(id(part) in self.seen for part in (layer, *layer.parameters(), *layer.buffers()))


def matching(module: torch.nn.Module, patterns: Sequence[str]) -> list[torch.nn.Module]:
    """Returns the outermost sub-modules that the patterns name."""
    layers, names = sub_modules(module), set()
    for pattern in patterns:
        if not (found := fnmatch.filter(layers, pattern)):
            raise InputError(f"keep_fp32: there is no sub-module '{pattern}'; {suggest(pattern, layers)}")
        names.update(found)
    outermost = (layers[name] for name in names if not any(name.startswith(f"{outer}.") for outer in names))
    return list(dict.fromkeys(part for layer in outermost for part in _callable_parts(layer)))


def _callable_parts(layer: torch.nn.Module) -> list[torch.nn.Module]:
    """Expands a ModuleList or ModuleDict into its layers. It is never called itself, so hooks on it would not run."""
    if isinstance(layer, torch.nn.ModuleList | torch.nn.ModuleDict):
        return [part for child in layer.children() for part in _callable_parts(child)]
    return [layer]
