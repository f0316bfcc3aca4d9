"""Builds this tool's intermediate images from the Dockerfiles in docker/."""

import logging
from collections.abc import Mapping, Sequence

from triton_builder.system.cache.store import package_files
from triton_builder.system.containers.engine import Engine
from triton_builder.system.containers.images import build_image, find_image, obtain_image
from triton_builder.system.digests import digest_of
from triton_builder.system.files import PACKAGE
from triton_builder.system.network import require_online

log = logging.getLogger(__name__)

DOCKERFILES = PACKAGE / "system/containers/dockerfiles"  # a link to docker/ in a checkout, and a copy of it in a wheel
PYTHON_IMAGE = "python:3.12-slim-bookworm"


def builder_image(
    engine: Engine, base: str, libraries: Sequence[str], own: Sequence[str], onnxruntime: str | None
) -> str:
    """`libraries` get the versions of constraints.txt, and `own`, the spec's requirements, those that they ask for.

    `onnxruntime` is a requirement that takes the place of the usual ONNX Runtime.
    """
    lines = (DOCKERFILES / "builder-requirements.txt").read_text().splitlines()
    if onnxruntime:
        lines = [onnxruntime if line.startswith("onnxruntime") else line for line in lines]
    files = {
        "docker/builder-requirements.txt": "\n".join([*lines, *libraries]).encode(),
        "constraints.txt": (DOCKERFILES / "constraints.txt").read_bytes(),
    }
    image = _made(engine, "builder", base, {}, files)
    return image_with_packages(engine, image, own) if own else image


def slim_image(engine: Engine, base: str, *, torch: str | None, onnxruntime: str | None) -> str:
    return _made(engine, "slim", base, {"TORCH": torch or "none", "ONNXRUNTIME": onnxruntime or "none"}, {})


def image_with_packages(engine: Engine, base: str, requirements: Sequence[str]) -> str:
    return _made(engine, "packages", base, {}, {"requirements.txt": "\n".join(requirements).encode()})


def _made(engine: Engine, kind: str, base: str, arguments: Mapping[str, str], files: Mapping[str, bytes]) -> str:
    """Builds an image unless it exists, and returns its name. The tag digests its inputs, so it is never stale."""
    code = {f"builder/triton_builder/{name}": path.read_bytes() for name, path in package_files().items()}
    dockerfile = (DOCKERFILES / f"{kind}.Dockerfile").read_bytes()
    context = {"Dockerfile": dockerfile, **files, **(code if b"COPY builder/" in dockerfile else {})}
    name = f"localhost/triton-builder/{kind}:{digest_of([obtain_image(engine, base)['Id'], arguments, context])[:16]}"
    if not find_image(engine, name):
        require_online(f"install packages into the {kind} image")
        log.info("building the %s image on %s", kind, base)
        build_image(engine, name, context, {"BASE": base, **arguments})
    return name
