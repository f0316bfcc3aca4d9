"""The types of GPU."""

from typing import Literal

from triton_builder.core.contract import Frozen

Target = Literal["auto", "gpu", "cpu"]
AMPERE = 8  # the major compute capability from which a plan can be made to load on later GPUs
LEAST_CAPABILITY = {"bf16": "8.0", "fp8": "8.9"}  # that TensorRT needs for a precision
# Keyed by Ray's accelerator type names.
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
        """Returns whether the compute capabilities match, which is all that Triton chooses a plan by."""
        return other is not None and other.compute_capability == self.compute_capability

    def why_lacks(self, precision: str) -> str | None:
        least = LEAST_CAPABILITY.get(precision, "0.0")
        return (
            f"{self} has no {precision}, which needs {least}; choose another precision"
            if float(self.compute_capability) < float(least)
            else None
        )

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability})"
