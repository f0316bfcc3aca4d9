"""Tells from its name whether one of NVIDIA's images runs on a GPU, so that no gigabytes are pulled in vain.

The limits are those of Triton's release notes.
"""

import re

from triton_builder.core.errors import MachineError
from triton_builder.core.gpu import Gpu

NVIDIA_IMAGE = re.compile(r"nvcr\.io/nvidia/(?:tritonserver|pytorch):(\d\d\.\d\d)-py3")
FIRST_FROM_TURING_ON, TURING = "25.03", 7.5
FIRST_WITH_CUDA_13 = "25.08"
FIRST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
# An image brings a newer CUDA along for data-centre GPUs, but only for them, and not for a driver before R470.
DESKTOP_GPU, OLDEST_CUDA_OF_DRIVER = re.compile("GeForce|TITAN"), (11, 4)


def require_gpu_runs(image: str, gpu: Gpu | None, driver_cuda: tuple[int, int] | None) -> None:
    """`driver_cuda` is the newest CUDA that the driver supports."""
    found = NVIDIA_IMAGE.fullmatch(image)
    if not (found and gpu and driver_cuda):
        return
    release = found[1]
    if release >= FIRST_FROM_TURING_ON and float(gpu.compute_capability) < TURING:
        raise MachineError(
            f"{image} needs compute capability {TURING}, and this machine has {gpu}",
            "Set the spec's 'triton' to \"24.10\", or build with --target cpu.",
        )
    cuda = 13 if release >= FIRST_WITH_CUDA_13 else 12
    oldest = (cuda, 0) if DESKTOP_GPU.search(gpu.name) else OLDEST_CUDA_OF_DRIVER
    if driver_cuda < oldest:
        raise MachineError(
            f"{image} has CUDA {cuda}, and the driver of {gpu.name} supports up to {driver_cuda[0]}.{driver_cuda[1]}",
            f"Install driver {FIRST_DRIVER[cuda]} or later, set the spec's 'triton' to an earlier release, or build "
            "with --target cpu.",
        )
