"""The library versions and GPUs that a Triton server has, and how a model can conflict with them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from triton_builder.core.gpu import Gpu
from triton_builder.core.releases import Release, known_releases

IN_CONTAINER = "Build with --in-container, and with 'triton' set to the server's release."


@dataclass(frozen=True)
class Runtime:
    name: str
    tensorrt: str | None = None
    torch: str | None = None
    # True if the image reports it; some versions in the release table are second-hand.
    tensorrt_is_reported: bool = False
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
    certain: bool  # False if the model may still load


def numbers(version: str | None) -> tuple[int, ...]:
    """The leading numbers of a version: 2.14.0a0+abc gives (2, 14, 0)."""
    found = re.match(r"\d+(\.\d+)*", version or "")
    return tuple(map(int, found[0].split("."))) if found else ()
