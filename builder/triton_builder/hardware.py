"""Finds the GPU through the driver, so that asking costs no import of torch."""

import ctypes
from typing import Literal

from triton_builder.contract import Frozen
from triton_builder.errors import MachineError

Target = Literal["auto", "gpu", "cpu"]

COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class Gpu(Frozen):
    name: str
    compute_capability: str

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability})"


def find_gpu() -> Gpu | None:
    """The first GPU that CUDA_VISIBLE_DEVICES lets this process see."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_CAPABILITY_MINOR, device)
    )
    return None if failed else Gpu(name=name.value.decode(), compute_capability=f"{major.value}.{minor.value}")


def choose_gpu(target: Target) -> Gpu | None:
    """The GPU to build for, or None for the CPU."""
    gpu = None if target == "cpu" else find_gpu()
    if target == "gpu" and gpu is None:
        raise MachineError(
            "the target is gpu, but no NVIDIA GPU answers on this machine",
            "Check the driver with nvidia-smi, or build with --target cpu.",
        )
    return gpu
