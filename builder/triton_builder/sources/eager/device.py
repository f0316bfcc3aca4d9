"""PyTorch's settings and state on a GPU."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from triton_builder.core.errors import BuilderError


class DeviceLost(BuilderError):
    """CUDA fails every call after a device-side assert, so no other route or input may be tried in this process."""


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
    """Called after a failure, to tell an ordinary one from one that has left the GPU unusable."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        raise DeviceLost(
            f"{failure}\n  CUDA cannot be used after that, so nothing else was tried",
            "An index is probably out of bounds: check each input's 'range'. --target cpu names the line.",
        ) from error


def release_gpu_memory() -> None:
    """PyTorch keeps the blocks that it has freed, and TensorRT or ONNX Runtime would lack them."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
