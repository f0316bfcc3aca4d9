"""What keeps a model from loading in a server of other versions, found out before that server starts."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from triton_builder.core.gpu import AMPERE, Gpu
from triton_builder.core.manifest import Manifest
from triton_builder.core.releases import Release, known_releases

IN_CONTAINER = "Build with --in-container, and with 'triton' set to the server's release."


@dataclass(frozen=True)
class Runtime:
    name: str
    tensorrt: str | None = None
    torch: str | None = None
    tensorrt_is_reported: bool = False  # by the image itself; the release table has some versions at second hand
    gpus: list[Gpu] = field(default_factory=list)

    @classmethod
    def of_release(cls, release: Release) -> Self:
        return cls(f"Triton {release.tag}", release.tensorrt, release.torch)

    @classmethod
    def of_image(cls, name: str, config: Mapping[str, Any], gpus: list[Gpu]) -> Self:
        env, listed = _variables(config), known_releases().get(release_of_image(config) or "")
        tensorrt = env.get("TRT_VERSION") or (config.get("Labels") or {}).get("com.nvidia.tensorrt.version")
        return cls(
            name,
            tensorrt or (listed.tensorrt if listed else None),
            env.get("PYTORCH_VERSION") or (listed.torch if listed else None),
            bool(tensorrt),
            gpus,
        )


def release_of_image(config: Mapping[str, Any]) -> str | None:
    """The release of NVIDIA's container that an image is, or is built on."""
    return _variables(config).get("NVIDIA_TRITON_SERVER_VERSION")


def _variables(config: Mapping[str, Any]) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in config.get("Env") or ())


@dataclass(frozen=True)
class Conflict:
    problem: str
    fix: str
    certain: bool  # if not, the model may load all the same


def find_conflicts(manifest: Manifest, runtime: Runtime) -> Iterator[Conflict]:
    built_by, served_by = manifest.tools["torch"], numbers(runtime.torch)[:2]
    if manifest.format == "torchscript" and served_by and numbers(built_by)[:2] > served_by:
        problem = f"torch {built_by} wrote it, so torch {runtime.torch} in {runtime.name} may not load it"
        yield Conflict(problem, IN_CONTAINER, certain=False)
    if manifest.platform != "tensorrt_plan":
        return
    plan = manifest.plans[0]  # the others have its settings
    if theirs := numbers(runtime.tensorrt):
        # A short version, such as the table's 10.9, stands for all that begin with it.
        ours = numbers(plan.library_version)[: len(theirs)]
        theirs = theirs[: len(ours)]
        if ours != theirs and not (plan.version_compatible and ours < theirs):
            problem = f"TensorRT {plan.library_version} built it, and {runtime.name} has TensorRT {runtime.tensorrt}"
            yield Conflict(problem, IN_CONTAINER, runtime.tensorrt_is_reported)
    if strangers := [gpu for gpu in runtime.gpus if not _loads_on(manifest, gpu)]:
        built_on = " and ".join(str(plan.gpu) for plan in manifest.plans)
        yield Conflict(
            f"its plan is for {built_on}, and the server has {strangers[0]}",
            "Build for the server's type of GPU, or set tensorrt.hardware_compatibility: ampere_plus.",
            # On a machine with several types, `instances.gpus` may keep the model off this one.
            len(strangers) == len(runtime.gpus),
        )


def _loads_on(manifest: Manifest, gpu: Gpu) -> bool:
    if manifest.compute_capabilities is None:
        return numbers(gpu.compute_capability) >= (AMPERE, 0)
    return gpu.compute_capability in manifest.compute_capabilities


def numbers(version: str | None) -> tuple[int, ...]:
    """The leading numbers of a version: 2.14.0a0+abc gives (2, 14, 0)."""
    found = re.match(r"\d+(\.\d+)*", version or "")
    return tuple(map(int, found[0].split("."))) if found else ()
