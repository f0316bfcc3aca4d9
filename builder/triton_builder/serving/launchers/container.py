"""Triton in a container."""

import dataclasses
import functools
import logging
import socket
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from triton_builder.core.errors import CheckError, MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.core.manifest import Manifest, called_by_clients
from triton_builder.core.runtime import Runtime, release_of_image
from triton_builder.formats import find_conflicts
from triton_builder.serving.api.with_triton import API_PORT, DRAIN, DRAIN_FILE, DRAIN_VARIABLE
from triton_builder.serving.launchers.base import (
    GET_A_GPU,
    Launcher,
    Needs,
    Ports,
    Process,
    Server,
    url_of,
    wait_until_ready,
)
from triton_builder.serving.launchers.embedded_backends import configs_for_image
from triton_builder.serving.settings import has_task, server_environment, server_flags, shared_memory_bytes
from triton_builder.system.containers.archives import members_of
from triton_builder.system.containers.engine import Engine, asking_engine
from triton_builder.system.containers.images import Image, find_image, obtain_image
from triton_builder.system.containers.lease import GPU_FIX, Container, Lease, leased
from triton_builder.system.containers.recipes import image_with_packages
from triton_builder.system.containers.tunnel import reachable
from triton_builder.system.processes import Output

log = logging.getLogger(__name__)

HTTP, GRPC, METRICS = 8000, 8001, 8002
API_START_SECONDS = 30


class InContainer(Launcher):
    """A Triton image, with a read-only copy of the repository."""

    kind = "docker"

    def __init__(self, engine: Engine, image: str, *, gpus: bool) -> None:
        self._engine = engine
        self._name = image
        self._gpus = gpus

    @functools.cached_property
    def _image(self) -> Image:
        return obtain_image(self._engine, self._name, for_gpus=self._gpus)

    def image(self) -> tuple[str, str | None]:
        found = find_image(self._engine, self._name)
        return self._name, found["Id"] if found else None

    def require_meets(self, models: Mapping[str, Needs]) -> None:
        for name, needs in models.items():
            if needs.gpu and not self._gpus:
                raise MachineError(f"{name} needs a GPU, and the container gets none", GET_A_GPU)

    def prepare(self, models: Collection[Needs]) -> None:
        log.debug("%s is %s, on %s", self._name, self._image["Id"], self._engine.name)
        with_requirements(self._engine, self._name, models)

    def require_can_serve(self, manifests: Mapping[str, Manifest]) -> None:
        super().require_can_serve(manifests)
        runtime = Runtime.of_image(self._name, self._image["Config"], self._visible_gpus() if self._gpus else [])
        for name, manifest in called_by_clients(manifests).items():
            for conflict in find_conflicts(manifest, runtime):
                if conflict.certain:
                    raise MachineError(f"{name} cannot load: {conflict.problem}", conflict.fix)
                log.warning("%s: %s. %s", name, conflict.problem, conflict.fix)

    def _visible_gpus(self) -> list[Gpu]:
        """Lists the GPUs inside a container: the engine may be remote, and an older Podman ignores GPU requests."""
        query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
        with leased(self._engine) as lease:
            probe = lease.start(self._name, query[1:], entrypoint=query[:1], gpus=True)
            lines = list(probe.lines())
            if probe.wait():
                raise MachineError(f"containers see no GPU: {' '.join(lines)}", GPU_FIX)
        cards = (line.rpartition(", ") for line in lines)
        return [Gpu(name=name, compute_capability=capability.strip()) for name, _, capability in cards if name]

    @contextmanager
    def _start(
        self, repository: Path, manifests: Collection[Manifest], arguments: list[str], ports: Ports, grace: int
    ) -> Iterator[Server]:
        published = self._published(ports, manifests)
        with leased(self._engine) as lease, ExitStack() as stack:
            container = self._run(lease, repository, manifests, arguments, published)
            for port, address in published.items():
                stack.enter_context(reachable(container, port, address))
            if grace:
                stack.callback(container.stop, grace)
                stack.callback(container.try_to_run, DRAIN)
            process = Process("Triton", container.ending, Output(container.lines()))
            api_url = url_of(*published[API_PORT]) if API_PORT in published else None
            server = Server(self.kind, *ports.urls(), [process], api_url)
            yield server
            self._after_use(container, server)

    def _published(self, ports: Ports, manifests: Collection[Manifest]) -> dict[int, tuple[str, int]]:
        """Returns this machine's address for each port of the container."""
        return {HTTP: (ports.host, ports.http), GRPC: (ports.host, ports.grpc), METRICS: (ports.host, ports.metrics)}

    def _run(
        self,
        lease: Lease,
        repository: Path,
        manifests: Collection[Manifest],
        arguments: list[str],
        ports: Mapping[int, tuple[str, int]],
    ) -> Container:
        configs = {
            f"{name}/config.pbtxt": text for name, text in configs_for_image(self._image["Config"], repository).items()
        }
        models = lease.read_only_copy(self._name, {**members_of(repository), **configs}, "/repository")
        # Keep the entry point: NVIDIA's sets up driver compatibility before it runs its arguments.
        entrypoint = self._image["Config"].get("Entrypoint") or [""]
        program = [] if entrypoint[0].endswith("tritonserver") else ["tritonserver"]
        flags = server_flags(manifests, release_of_image(self._image["Config"]))
        command = [*program, "--model-repository=/repository", *arguments, *flags]
        return lease.start(
            with_requirements(self._engine, self._name, map(Needs.of, manifests)),
            command,
            gpus=self._gpus,
            mounts=[models],
            ports=ports,
            shared_memory=shared_memory_bytes(manifests),
            environment=server_environment(manifests) | {DRAIN_VARIABLE: DRAIN_FILE},
        )

    def _after_use(self, container: Container, server: Server) -> None:
        pass


class FinishedImage(InContainer):
    """A serving image as it will be deployed: its own models, command, user and health check."""

    def prepare(self, models: Collection[Needs]) -> None:
        """It has all that its models need."""

    def _published(self, ports: Ports, manifests: Collection[Manifest]) -> dict[int, tuple[str, int]]:
        published = super()._published(ports, manifests)
        if has_task(manifests):
            with socket.create_server((ports.host, 0)) as free:
                published[API_PORT] = free.getsockname()[:2]
        return published

    def _run(
        self,
        lease: Lease,
        repository: Path,
        manifests: Collection[Manifest],
        arguments: list[str],
        ports: Mapping[int, tuple[str, int]],
    ) -> Container:
        return lease.start(self._name, None, gpus=self._gpus, ports=ports, shared_memory=shared_memory_bytes(manifests))

    def _after_use(self, container: Container, server: Server) -> None:
        if server.api_url:
            process = dataclasses.replace(server.processes[0], name="the image's API")
            wait_until_ready(process, f"http://{server.api_url}/health", API_START_SECONDS)
        api = self._engine.api
        with asking_engine("run the health check"):
            _, *command = api.inspect_container(container.id)["Config"]["Healthcheck"]["Test"]
            check = api.exec_create(container.id, command)["Id"]
            output = api.exec_start(check).decode(errors="replace")
            if api.exec_inspect(check)["ExitCode"]:
                raise CheckError(f"the image's health check fails although Triton is ready: {output.strip()}")


def with_requirements(engine: Engine, image: str, models: Iterable[Needs]) -> str:
    """Returns the image, extended with the pip packages that the Python models need."""
    requirements = sorted({line for needs in models for line in needs.requirements})
    return image_with_packages(engine, image, requirements) if requirements else image
