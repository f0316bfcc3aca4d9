"""The flags and environment variables that a Triton server needs for a set of models."""

from collections import Counter
from collections.abc import Collection, Sequence

from triton_builder.core.manifest import Manifest
from triton_builder.formats import FORMATS

# The command of a serving image. Auto-complete could change the configs that were validated.
SERVING_COMMAND = ("tritonserver", "--model-repository=/models", "--disable-auto-complete-config")
API_FOLDER = "/opt/triton-builder-api/api"  # an image's copy of serving/api
HTTP_LIMIT = 64 * 2**20  # Triton's default for one request
FIRST_RELEASE_WITH_LIMIT = "25.06"  # earlier ones have no limit, and refuse the flag
LARGEST_REQUEST = 2**31 - 1  # gRPC's message size limit
CUDA_POOL = 64 * 2**20  # Triton's default for each GPU
LEAST_SHARED_MEMORY = 2**30  # as NVIDIA recommends
FIRST_RELEASE_LOADING_AOTI_SAFELY = "26.09"  # earlier ones can crash while they load two packages at once


def has_task(manifests: Collection[Manifest]) -> bool:
    return any(manifest.task for manifest in manifests)


def serving_command(manifests: Collection[Manifest], flags: Sequence[str]) -> list[str]:
    with_api = ["python3", f"{API_FOLDER}/with_triton.py"] if has_task(manifests) else []
    return [*with_api, *SERVING_COMMAND, *flags]


def server_flags(manifests: Collection[Manifest], release: str | None) -> list[str]:
    """Returns tritonserver's flags. `release` is NVIDIA's, or None for the embedded server and unknown images."""
    return [*_loading_flags(manifests, release), *_sizing_flags(manifests, release), *_speed_flags(manifests)]


def _loading_flags(manifests: Collection[Manifest], release: str | None) -> list[str]:
    flags = []
    if any(plan.version_compatible for manifest in manifests for plan in manifest.plans):
        flags.append("--backend-config=tensorrt,version-compatible=true")
    packages = [manifest for manifest in manifests if manifest.platform == "torch_aoti"]
    if len(packages) > 1 and (release or "") < FIRST_RELEASE_LOADING_AOTI_SAFELY:
        flags.append("--model-load-thread-count=1")
    return flags


def _sizing_flags(manifests: Collection[Manifest], release: str | None) -> list[str]:
    flags = []
    largest = max((manifest.request_bytes for manifest in manifests), default=0)
    if largest > HTTP_LIMIT and (release or "") >= FIRST_RELEASE_WITH_LIMIT:
        flags.append(f"--http-max-input-size={min(largest, LARGEST_REQUEST)}")
    pools: Counter[int] = Counter()
    for manifest in manifests:
        pools.update(manifest.cuda_pool_bytes)
    flags += [f"--cuda-memory-pool-byte-size={gpu}:{CUDA_POOL + size}" for gpu, size in sorted(pools.items())]
    return flags


def _speed_flags(manifests: Collection[Manifest]) -> list[str]:
    """The global pool would override any model's own number of threads."""
    wanted = {manifest.thread_pool for manifest in manifests} - {None}
    return ["--backend-config=onnxruntime,enable-global-threadpool=1"] if wanted == {"shared"} else []


def shared_memory_bytes(manifests: Collection[Manifest]) -> int:
    """Returns the size of a container's /dev/shm. It is a limit: only what is used takes memory."""
    return LEAST_SHARED_MEMORY + sum(manifest.shared_memory_bytes for manifest in manifests)


def server_environment(manifests: Collection[Manifest]) -> dict[str, str]:
    """Returns the server's environment. It turns TF32 off server-wide: the PyTorch back end cannot per model."""
    environment = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
    for form in {manifest.format for manifest in manifests} & FORMATS.keys():
        environment |= FORMATS[form].server_environment
    # A plan loads only if this variable is unset, as it was during the build.
    if not any(manifest.serves_plan or manifest.tf32 == "on" for manifest in manifests):
        environment["NVIDIA_TF32_OVERRIDE"] = "0"
    return environment


def notes_on_server(manifests: Collection[Manifest], release: str) -> tuple[list[str], list[str]]:
    """Returns notes and details for starting tritonserver without this tool: what it needs, and what gives it room."""
    environment = server_environment(manifests)
    del environment["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"]  # that is libtorch's default
    if not any(manifest.tf32 == "server" and manifest.target == "gpu" for manifest in manifests):
        environment.pop("NVIDIA_TF32_OVERRIDE", None)
    needs = [*_loading_flags(manifests, release), *(f"{name}={value}" for name, value in environment.items())]
    room = [*_sizing_flags(manifests, release), f"{shared_memory_bytes(manifests) / 2**30:.1f} GiB of /dev/shm"]
    notes = [f"A Triton that you start yourself needs {' and '.join(needs)}."] if needs else []
    details = [f"For the largest requests, a Triton that you start yourself needs {' and '.join(room)}."]
    return notes, details + [f"On a CPU it decodes faster with {flag}." for flag in _speed_flags(manifests)]
