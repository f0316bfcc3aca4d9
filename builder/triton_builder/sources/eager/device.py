"""Manages PyTorch's settings and state on a GPU."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from triton_builder.core.errors import BuilderError


class DeviceLost(BuilderError):
    """Raised after a device-side assert.

    CUDA then fails every call, so this process may try no other route or input.
    """


def use_exact_fp32() -> None:
    """Switches TF32 off, which the user's code or a default may have switched on."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False


@contextmanager
def cudnn_tf32(*, allowed: bool) -> Iterator[None]:
    torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        use_exact_fp32()


@contextmanager
def plain_masked_attention() -> Iterator[None]:
    """Computes attention with a mask by its formula, as an ONNX graph does, and not with a GPU's fused kernel.

    That kernel gives other numbers for padded queries, and in torch 2.11 a wrong last row of 65 if heads share keys.
    Attention with no mask stays fused, since a long sequence's scores may not fit in memory.
    """
    own = functional.scaled_dot_product_attention

    def attend(query: Any, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **options: Any) -> Any:
        with nullcontext() if attn_mask is None else sdpa_kernel(SDPBackend.MATH):
            return own(query, key, value, attn_mask, *rest, **options)

    with mock.patch.object(functional, "scaled_dot_product_attention", attend):
        yield


def require_working_device(failure: str) -> None:
    """Raises DeviceLost if the failure that just happened has left the GPU unusable."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        raise DeviceLost(
            f"{failure}\n  CUDA cannot be used after that, so nothing else was tried",
            "An index is probably out of bounds: check each input's 'range'. --target cpu names the line.",
        ) from error


def release_gpu_memory() -> None:
    """Releases the GPU memory that PyTorch has cached, so that TensorRT or ONNX Runtime can use it."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
