"""Ties containers, volumes and unvalidated images to the job that made them, so that they never outlive it."""

import logging
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import docker
import requests
from docker.types import DeviceRequest, Mount, Ulimit

from triton_builder.core.errors import MachineError
from triton_builder.system.containers.archives import Members, archived
from triton_builder.system.containers.engine import Engine, asking_engine, connect
from triton_builder.system.hardware import visible_gpus

log = logging.getLogger(__name__)

LABEL = "triton-builder.lease"
CANDIDATE = "localhost/triton-builder/candidate"
ULIMITS = [Ulimit(name="memlock", soft=-1, hard=-1), Ulimit(name="stack", soft=2**26, hard=2**26)]
WATCHDOG_SECONDS = 90
GPU_FIX = "The engine needs the NVIDIA Container Toolkit, and Podman its CDI spec. Or build with --target cpu."


@dataclass(frozen=True)
class Container:
    engine: Engine
    id: str

    def ending(self) -> str | None:
        with asking_engine("inspect its container"):
            state = self.engine.api.inspect_container(self.id)["State"]
        if state["Running"]:
            return None
        return "ran out of memory" if state.get("OOMKilled") else f"exited with status {state['ExitCode']}"

    def lines(self) -> Iterator[str]:
        """Yields the container's output as it comes, until the container ends or is removed."""
        pending = b""
        with suppress(docker.errors.DockerException, requests.RequestException):
            for chunk in self.engine.api.logs(self.id, stream=True, follow=True):
                *whole, pending = (pending + chunk).split(b"\n")
                yield from (line.decode(errors="replace") for line in whole)
        if pending:
            yield pending.decode(errors="replace")

    def wait(self) -> int:
        with asking_engine("wait for its container"):
            return int(self.engine.api.wait(self.id)["StatusCode"])

    def try_to_run(self, command: Sequence[str]) -> None:
        """Runs a command in the container and waits for it, unless the container has ended."""
        with suppress(docker.errors.DockerException, requests.RequestException):
            self.engine.api.exec_start(self.engine.api.exec_create(self.id, list(command))["Id"])

    def stop(self, grace: int) -> None:
        with suppress(docker.errors.DockerException, requests.RequestException):  # removal follows anyway
            self.engine.api.stop(self.id, timeout=grace)


class Lease:
    def __init__(self, engine: Engine, token: str) -> None:
        self._engine = engine
        self._labels = {LABEL: token}
        self.image_name = f"{CANDIDATE}:{token}"  # an image with no other name goes with the lease

    def start(
        self,
        image: str,
        command: Sequence[str] | None,
        *,
        gpus: bool,
        mounts: Sequence[Mount] = (),
        ports: Mapping[int, tuple[str, int]] | None = None,
        shared_memory: int = 2**30,
        **options: Any,
    ) -> Container:
        api = self._engine.api
        host: dict[str, Any] = {"mounts": list(mounts), "port_bindings": ports, "shm_size": shared_memory}
        if any(mount["Type"] == "bind" for mount in mounts):
            host["security_opt"] = ["label=disable"]  # else SELinux hides the user's files, or they must be relabelled
        if gpus:
            chosen = visible_gpus()
            host["device_requests"] = [gpu_request(chosen, is_podman=self._engine.is_podman)]
            if chosen and all(name.startswith(("GPU-", "MIG-")) for name in chosen):  # to keep their order
                options["environment"] = {**options.get("environment", {}), "CUDA_VISIBLE_DEVICES": ",".join(chosen)}
        with asking_engine(f"start {image}", GPU_FIX if gpus else "Check that the image has that program."):
            config = api.create_host_config(ulimits=self._ulimits(image), **host)
            made = api.create_container(
                image, command, host_config=config, ports=list(ports or ()), labels=self._labels, **options
            )
            api.start(made["Id"])
        return Container(self._engine, made["Id"])

    def _ulimits(self, image: str) -> list[Ulimit]:
        """Returns the ulimits if a trial container starts with them, since a rootless engine may not raise them.

        The trial has no ports, because Podman keeps those of a failed start.
        """
        api = self._engine.api
        config = api.create_host_config(ulimits=ULIMITS, network_mode="none")
        trial = api.create_container(image, entrypoint=["true"], host_config=config, labels=self._labels)
        try:
            api.start(trial["Id"])
        except docker.errors.APIError as error:
            log.debug("going on with the engine's own ulimits: %s", error.explanation)
            return []
        return ULIMITS

    def read_only_copy(self, image: str, members: Members, target: str) -> Mount:
        """Copies files into a read-only volume through the engine's API, so the engine need not see this disk."""
        api = self._engine.api
        with archived(members) as archive, asking_engine("take a copy of the repository"):
            volume = api.create_volume(f"triton-builder-{uuid.uuid4().hex}", labels=self._labels)["Name"]
            # At a path that no image has: an engine fills a new volume with what it covers.
            config = api.create_host_config(mounts=[Mount(f"/{volume}", volume)])
            holder = api.create_container(image, ["true"], host_config=config, labels=self._labels)
            api.put_archive(holder["Id"], f"/{volume}", archive)
        return Mount(target, volume, read_only=True)


def gpu_request(chosen: Sequence[str] | None, *, is_podman: bool) -> DeviceRequest:
    """Returns the device request for these GPUs, or for all if `chosen` is None."""
    if chosen is not None and not chosen:
        raise MachineError("CUDA_VISIBLE_DEVICES hides every GPU", "Unset it, or name a GPU in it.")
    if is_podman:
        return DeviceRequest(driver="cdi", device_ids=[f"nvidia.com/gpu={name}" for name in chosen or ["all"]])
    return DeviceRequest(**{"device_ids": list(chosen)} if chosen else {"count": -1}, capabilities=[["gpu"]])


@contextmanager
def leased(engine: Engine) -> Iterator[Lease]:
    token = uuid.uuid4().hex
    # If this process dies without cleaning up, even by kill -9, the watchdog's stdin closes and it does so.
    command = ["sh", "-c", 'read _ || exec "$@"', "sh", sys.executable, "-P", "-m", __name__, token]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as watchdog:
        try:
            yield Lease(engine, token)
        finally:
            try:
                release(engine, token)
            except MachineError as error:
                log.warning("%s", error.message)  # not to hide the failure that brought us here
            else:
                watchdog.communicate(b"released\n")


def release(engine: Engine, token: str) -> None:
    api, mine = engine.api, {"label": f"{LABEL}={token}"}
    with asking_engine(f"remove the containers labelled {mine['label']}"):
        for container in api.containers(all=True, filters=mine):
            with suppress(docker.errors.APIError):
                api.kill(container["Id"])  # Podman's forced removal would first wait ten seconds
            with suppress(docker.errors.NotFound):
                api.remove_container(container["Id"], force=True, v=True)
        for volume in api.volumes(filters=mine)["Volumes"] or ():
            api.remove_volume(volume["Name"])
        with suppress(docker.errors.NotFound):
            api.remove_image(f"{CANDIDATE}:{token}", force=True)


def release_for_dead_owner(token: str) -> None:
    """Releases until two passes in a row succeed.

    The engine may be slow to answer, or still be carrying out the owner's last call, which can make something anew.
    """
    deadline = time.monotonic() + WATCHDOG_SECONDS
    clean_passes = 0
    while clean_passes < 2 and time.monotonic() < deadline:
        try:
            release(connect(), token)
            clean_passes += 1
        except MachineError:
            clean_passes = 0
        time.sleep(1)


if __name__ == "__main__":
    release_for_dead_owner(sys.argv[1])
