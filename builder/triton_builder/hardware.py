"""Finds the GPU through the driver, so that asking costs no import of torch."""

import ctypes
import itertools
import os
import re
import uuid
from typing import Literal

from triton_builder.contract import Frozen
from triton_builder.errors import MachineError

Target = Literal["auto", "gpu", "cpu"]

COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76  # CUdevice_attribute

AMPERE = 8  # the major compute capability from which a plan can be made to load on later GPUs

# By the names that Ray gives them.
COMPUTE_CAPABILITIES = {
    "V100": "7.0",
    "T4": "7.5",
    **dict.fromkeys(["A100", "A30"], "8.0"),
    **dict.fromkeys(["A10", "A10G", "A40"], "8.6"),
    **dict.fromkeys(["L4", "L40", "L40S"], "8.9"),
    **dict.fromkeys(["H20", "H100", "H200", "GH200"], "9.0"),
    **dict.fromkeys(["B200", "GB200"], "10.0"),
    **dict.fromkeys(["B300", "GB300"], "10.3"),
    "RTX-PRO-6000": "12.0",
}


class Gpu(Frozen):
    name: str
    compute_capability: str

    def is_like(self, other: "Gpu | None") -> bool:
        """Triton chooses among plans by compute capability alone."""
        return other is not None and other.compute_capability == self.compute_capability

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability})"


def find_gpu() -> Gpu | None:
    """The first GPU that CUDA_VISIBLE_DEVICES lets this process see."""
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


def visible_gpus() -> list[str] | None:
    """The GPUs that CUDA_VISIBLE_DEVICES names, as a container engine does. None if it is not set."""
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
    """The GPU to build for, or None for the CPU."""
    gpu = None if target == "cpu" else find_gpu()
    if target == "gpu" and gpu is None:
        raise MachineError(
            "the target is gpu, but no NVIDIA GPU answers on this machine",
            "Check the driver with nvidia-smi, or build with --target cpu.",
        )
    return gpu
