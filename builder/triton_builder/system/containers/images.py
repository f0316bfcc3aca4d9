"""Pulls, builds and pushes images. The engine reports their failures inside its stream, not as exceptions."""

import collections
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import docker

from triton_builder.core.errors import InputError, MachineError
from triton_builder.system.containers.archives import Members, archived
from triton_builder.system.containers.engine import Engine, asking_engine
from triton_builder.system.containers.gpu_support import require_gpu_runs
from triton_builder.system.hardware import driver_cuda_version, find_gpu
from triton_builder.system.network import require_online

log = logging.getLogger(__name__)

Image = dict[str, Any]  # as the engine describes it

NAME = r"([\w.-]+(:\d+)?/)?[a-z0-9]+([._/-]+[a-z0-9]+)*(:\w[\w.-]{0,127})?"
LOG_IN = "Check the name, and that Docker's config has credentials for that registry (docker login)."


def require_name(name: str, *, digest_allowed: bool = True) -> None:
    digest = r"(@sha256:[0-9a-f]{64})?" if digest_allowed else ""
    if not re.fullmatch(NAME + digest, name, re.ASCII):
        raise InputError(f"'{name}' is not a name for an image", "Write [REGISTRY/]NAME[:TAG], the name in lower case.")


def find_image(engine: Engine, name: str) -> Image | None:
    require_name(name)
    with asking_engine(f"look for {name}"):
        try:
            return dict(engine.api.inspect_image(name))
        except docker.errors.NotFound:
            return None


def obtain_image(engine: Engine, name: str, *, for_gpus: bool = False) -> Image:
    """Pull an image unless the engine has it. `for_gpus` says that it is to run on GPUs."""
    if image := find_image(engine, name):
        return image
    require_online(f"pull {name}")
    if for_gpus and engine.is_local:
        require_gpu_runs(name, find_gpu(), driver_cuda_version())
    with asking_engine(f"pull {name}", LOG_IN):
        _transfer(f"pulling {name}", engine.api.pull(name, stream=True, decode=True))
        return dict(engine.api.inspect_image(name))


def build_image(
    engine: Engine, name: str, context: Members, arguments: Mapping[str, str], labels: Mapping[str, str] | None = None
) -> Image:
    output: collections.deque[str] = collections.deque(maxlen=12)
    with archived(context) as archive, asking_engine(f"build {name}"):
        stream = engine.api.build(
            fileobj=archive,
            custom_context=True,
            tag=name,
            buildargs=dict(arguments),
            labels=labels,
            rm=True,
            forcerm=True,
            decode=True,
        )
        try:
            for event in _checked(stream):
                for line in filter(str.strip, event.get("stream", "").splitlines()):
                    log.debug("%s", line)
                    output.append(f"\n  {line[:300]}")
        except docker.errors.DockerException as error:
            raise MachineError(f"building {name} failed: {str(error).strip()}{''.join(output)}") from error
        return dict(engine.api.inspect_image(name))


def push_image(engine: Engine, name: str) -> str:
    """Pushes an image and returns its digest.

    The SDK takes the credentials from Docker's config, and sends them to the engine alone.
    """
    repository, tag = qualified(name)
    with asking_engine(f"push {name}", f"{LOG_IN} The image has passed, so `docker push` can finish the job."):
        last = _transfer(f"pushing {name}", engine.api.push(repository, tag, stream=True, decode=True))
    if found := re.search(r"digest: (sha256:[0-9a-f]{64})", last):
        return found[1]
    raise MachineError(f"the push of {name} ended without a digest, at: {last}")


def qualified(name: str) -> tuple[str, str]:
    """Returns the repository with its registry, and the tag. Podman would match `a:1` to any name that ends in it."""
    repository, tag = docker.utils.parse_repository_tag(name)
    registry, path = docker.auth.resolve_repository_name(repository)
    if registry == docker.auth.INDEX_NAME and "/" not in path:
        path = f"library/{path}"
    return f"{registry}/{path}", tag or "latest"


def _checked(stream: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for event in stream:
        if failure := event.get("error") or (event.get("errorDetail") or {}).get("message"):
            raise docker.errors.DockerException(failure)
        yield event


def _transfer(doing: str, stream: Iterable[dict[str, Any]]) -> str:
    """Show a pull's or a push's progress. Returns its last status."""
    log.info("%s", doing)
    status = ""
    layers: dict[str, tuple[int, int]] = {}
    for event in _checked(stream):
        status, detail = event.get("status") or status, event.get("progressDetail") or {}
        if status in ("Downloading", "Pushing") and detail.get("current"):
            layers[event["id"]] = detail["current"], max(detail.get("total", 0), detail["current"])
            done, total = (sum(sizes) / 1e6 for sizes in zip(*layers.values(), strict=True))
            log.info("%s: %.0f of %.0f MB", doing, done, total, extra={"update": True})
        elif not detail:
            log.debug("%s %s", event.get("id", ""), status)
    return status
