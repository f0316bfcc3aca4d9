"""The flags and environment variables that a Triton server needs for a set of models."""

from collections.abc import Collection

from triton_builder.core.contract import item_size
from triton_builder.core.manifest import Manifest
from triton_builder.formats import FORMATS

# The command of a serving image. Auto-complete could change the configs that were validated.
SERVING_COMMAND = ("tritonserver", "--model-repository=/models", "--disable-auto-complete-config")
HTTP_LIMIT = 64 * 2**20  # Triton's default for one request
FIRST_RELEASE_WITH_LIMIT = "25.06"  # earlier ones have no limit, and refuse the flag
LARGEST_REQUEST = 2**31 - 1  # gRPC's message size limit
JSON_FACTOR = 6  # as text, a number takes up to this many times its bytes


def server_flags(manifests: Collection[Manifest], release: str | None) -> list[str]:
    """Returns tritonserver's flags. `release` is NVIDIA's, or None for the embedded server and unknown images."""
    flags = []
    if any(plan.version_compatible for manifest in manifests for plan in manifest.plans):
        flags.append("--backend-config=tensorrt,version-compatible=true")
    largest = JSON_FACTOR * max(map(_request_bytes, manifests), default=0)
    if largest > HTTP_LIMIT and (release or "") >= FIRST_RELEASE_WITH_LIMIT:
        flags.append(f"--http-max-input-size={min(largest, LARGEST_REQUEST)}")
    return flags


def server_environment(manifests: Collection[Manifest]) -> dict[str, str]:
    """Returns the server's environment. It turns TF32 off server-wide: the PyTorch back end cannot per model."""
    environment = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
    for form in {manifest.format for manifest in manifests} & FORMATS.keys():
        environment |= FORMATS[form].server_environment
    # A plan loads only if this variable is unset, as it was during the build.
    if not any(manifest.serves_plan or manifest.tf32 == "on" for manifest in manifests):
        environment["NVIDIA_TF32_OVERRIDE"] = "0"
    return environment


def notes_on_server(manifests: Collection[Manifest], release: str) -> list[str]:
    """Returns a note on the flags and variables needed to start tritonserver without this tool."""
    needs = server_flags(manifests, release)
    environment = server_environment(manifests)
    del environment["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"]  # that is libtorch's default
    if not any(manifest.tf32 == "server" and manifest.target == "gpu" for manifest in manifests):
        environment.pop("NVIDIA_TF32_OVERRIDE", None)
    needs += [f"{name}={value}" for name, value in environment.items()]
    return [f"A Triton that you start yourself needs {' and '.join(needs)}."] if needs else []


def _request_bytes(manifest: Manifest) -> int:
    """Returns the size of the largest request. For axes with no dim, it relies on the largest checked request."""
    contract = manifest.contract
    total = sum(contract.most_elements(tensor) * item_size(tensor.dtype) for tensor in contract.inputs)
    return max(total, manifest.largest_request)
