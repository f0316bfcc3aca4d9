"""Finds the GPU through the driver, so that asking costs no import of torch."""

import ctypes
import itertools
import os
import re
import uuid

from triton_builder.core.errors import MachineError
from triton_builder.core.gpu import Gpu, Target

COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def find_gpu() -> Gpu | None:
    """Returns the first GPU that CUDA_VISIBLE_DEVICES lets this process see, or None."""
    if (driver := _driver()) is None:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_CAPABILITY_MINOR, device)
    )
    return None if failed else Gpu(name=name.value.decode(), compute_capability=f"{major.value}.{minor.value}")


def driver_cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA that the driver supports, or None if there is no driver."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def visible_gpus() -> list[str] | None:
    """Returns the GPUs in CUDA_VISIBLE_DEVICES under a container engine's names for them, or None if it is not set."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    entries = (entry.strip() for entry in listed.split(","))
    names = list(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-\S+").fullmatch, entries))  # CUDA stops there too
    # CUDA numbers GPUs by speed and an engine by their slot, so a number may mean another card there.
    return [name if name.startswith("MIG-") else _uuid_of(place) or name for place, name in enumerate(names)]


def _uuid_of(ordinal: int) -> str | None:
    driver, device, raw = _driver(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid(raw, device):
        return None
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def choose_gpu(target: Target) -> Gpu | None:
    """Returns the GPU to build for, or None for the CPU."""
    gpu = None if target == "cpu" else find_gpu()
    if target == "gpu" and gpu is None:
        raise MachineError(
            "the target is gpu, but no NVIDIA GPU answers on this machine",
            "Check the driver with nvidia-smi, or build with --target cpu.",
        )
    return gpu


def cores() -> int:
    """Returns the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
