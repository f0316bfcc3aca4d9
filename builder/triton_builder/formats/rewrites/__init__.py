"""Replaces operators that an exporter or a runtime gets wrong or lacks by others with the same result."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from triton_builder.formats.rewrites.calls import name_of
from triton_builder.formats.rewrites.fused_attention import fused_attention
from triton_builder.formats.rewrites.operators import DYNAMO_REWRITES, TRACE_REWRITES
from triton_builder.formats.rewrites.optimizer import keep_small_constants
from triton_builder.formats.rewrites.sequences import ShortenedSorts, WidenedBytes
from triton_builder.formats.rewrites.views import TracedViews

NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # which PyTorch's operators take too


class OnnxRewrites(TorchFunctionMode):
    """Applies the table of rewrites to the code that runs in its block. Scripted code stays as it is."""

    def __init__(self, *, fuses_attention: bool = False) -> None:
        """With `fuses_attention`, a traced graph runs only in ONNX Runtime."""
        super().__init__()
        self._fuses_attention = fuses_attention
        self._sequences = (ShortenedSorts(), WidenedBytes())
        self._views = TracedViews()
        if torch.compiler.is_exporting():
            keep_small_constants()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if error is None:
            self._views.refresh_all()

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.jit.is_tracing():
            return self._views.call(name_of(func), functools.partial(self._rewritten, func), args, kwargs)
        return self._rewritten(func, *args, **kwargs)

    def _rewritten(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        table = TRACE_REWRITES if torch.jit.is_tracing() else DYNAMO_REWRITES
        named = {NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
        result = table[func](*args, **named) if func in table and "out" not in kwargs else None
        if result is None and self._fuses_attention and name_of(func) == "scaled_dot_product_attention":
            result = fused_attention(*args, **kwargs)
        if result is None and args and isinstance(args[0], Tensor):
            results = (sequence.rewrite(func, args, kwargs) for sequence in self._sequences)
            result = next((one for one in results if one is not None), None)
        return func(*args, **kwargs) if result is None else result


@contextmanager
def inlined_autograd_functions() -> Iterator[None]:
    """Runs the forward pass of each autograd.Function as plain code, since TorchScript cannot save one.

    Activation checkpointing is such a function too.
    """

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls.setup_context is not torch.autograd.Function.setup_context:
            return cls.forward(*args, **kwargs)
        context: Any = FunctionCtx()
        context.needs_input_grad = (False,) * len(args)
        return cls.forward(context, *args, **kwargs)

    with mock.patch.object(torch.autograd.Function, "apply", classmethod(apply)):
        yield
