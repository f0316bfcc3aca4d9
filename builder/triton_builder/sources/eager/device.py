"""Manages PyTorch's settings and state on a GPU."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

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
