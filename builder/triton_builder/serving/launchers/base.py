"""The base class of the Triton launchers, and the handle of a launched server."""

import logging
import re
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from triton_builder.core.errors import CheckError, InputError
from triton_builder.core.manifest import Manifest
from triton_builder.system.processes import Output

log = logging.getLogger(__name__)

Protocol = Literal["grpc", "http"]

LOOPBACK = "127.0.0.1"
DEFAULT_TIMEOUT = 300.0
GET_A_GPU = (
    "Use --server docker on a machine with a GPU. Or build with --target cpu, or with --server none to publish it "
    "checked but not served."
)
# Triton logs these as errors on every machine without a GPU, and carries on.
HARMLESS = re.compile(r"CUDA driver|CudaDriverHelper|pinned|CUDA memory pool|cuda_memory_manager", re.IGNORECASE)


@dataclass(frozen=True)
class Ports:
    """Port 0 is a free one."""

    host: str = LOOPBACK
    http: int = 0
    grpc: int = 0
    metrics: int = 0

    def urls(self) -> tuple[str, str, str]:
        return url_of(self.host, self.http), url_of(self.host, self.grpc), url_of(self.host, self.metrics)


@dataclass(frozen=True)
class Process:
    name: str
    ending: Callable[[], str | None]  # how it has ended, if it has
    output: Output
    pid: int | None = None  # None in a container

    def require_alive(self) -> None:
        if ending := self.ending():
            raise CheckError(f"{self.name} {ending}:\n{explain(self.output.lines())}", "--verbose shows its whole log.")


@dataclass(frozen=True)
class Server:
    """A launched Triton. The URLs are HOST:PORT, as tritonclient takes them."""

    kind: str
    http_url: str
    grpc_url: str
    metrics_url: str
    processes: Sequence[Process]  # Triton's, and then the API's if it runs apart
    api_url: str | None = None

    def require_alive(self, seconds: float = 0) -> None:
        """Raises if the server exits within `seconds`. Its connections close before the exit is visible."""
        deadline = time.monotonic() + seconds
        while self.processes[0].ending() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in self.processes:
            process.require_alive()

    def wait(self) -> None:
        """Block for as long as the server runs, and raise if it ends."""
        while True:
            self.require_alive()
            time.sleep(0.2)


@dataclass(frozen=True)
class Needs:
    """What a model asks of a server. A spec tells it before the export, and a manifest after."""

    gpu: bool
    python: bool  # it is a task or a Python model, or calls one
    requirements: Sequence[str] = ()

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(manifest.needs_gpu, manifest.needs_python, manifest.requirements)


class Launcher(ABC):
    kind: str

    @abstractmethod
    def require_meets(self, models: Mapping[str, Needs]) -> None:
        """Raises MachineError if this server cannot run one of these models. It downloads nothing."""

    @abstractmethod
    def prepare(self, models: Collection[Needs]) -> None:
        """Downloads what the server lacks for these models."""

    @abstractmethod
    def _start(
        self, repository: Path, manifests: Collection[Manifest], arguments: list[str], ports: Ports, grace: int
    ) -> AbstractContextManager[Server]: ...

    def image(self) -> tuple[str | None, str | None]:
        """The name and the id of the server's image, if it has one."""
        return None, None

    def require_can_serve(self, manifests: Mapping[str, Manifest]) -> None:
        self.require_meets({name: Needs.of(manifest) for name, manifest in manifests.items()})

    @contextmanager
    def launch(
        self,
        repository: Path,
        manifests: Mapping[str, Manifest],
        *,
        timeout: float,
        load_all: bool = False,
        ports: Ports | None = None,
        grace: int = 0,
    ) -> Iterator[Server]:
        """Yields once all the models are ready.

        `load_all` also loads the folders that have no manifest.
        With a `grace`, the tasks finish their requests at the end, and Triton then has so many seconds to stop.
        """
        self.require_can_serve(manifests)
        self.prepare([Needs.of(manifest) for manifest in manifests.values()])
        arguments = [f"--exit-timeout-secs={grace}"]
        # Auto-complete could change a config, and what is validated must be what was written. Others may rely on it.
        if not any(manifest.hand_written for manifest in manifests.values()):
            arguments.append("--disable-auto-complete-config")
        if not load_all:
            arguments += ["--model-control-mode=explicit", *(f"--load-model={name}" for name in manifests)]
        ports = _reserved(ports or Ports())
        log.info("starting Triton (%s)", self.kind)
        with self._start(repository, manifests.values(), arguments, ports, grace) as server:
            wait_until_ready(server.processes[0], f"http://{server.http_url}/v2/health/ready", timeout)
            yield server


def url_of(host: str, port: int) -> str:
    return f"{LOOPBACK if host == '0.0.0.0' else host}:{port}"


def explain(lines: Sequence[str]) -> str:
    """Returns the error messages in the server's log, or else its last lines."""
    errors = [found[1] for line in lines if (found := re.match(r'(?:E\d{4} [^\]]*\] |error: )"?(.*?)"?$', line))]
    reasons = [error.split("\\n\\nAt:")[0].replace('\\"', '"') for error in errors if not HARMLESS.search(error)]
    return "\n".join(f"  {reason[:1000]}" for reason in list(dict.fromkeys(reasons))[:8] or lines[-8:])


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error}", f"Stop what is using it, or choose another with {flag}."
        ) from error


def is_free(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port)).close()
    except OSError:
        return False
    return True


def _reserved(ports: Ports) -> Ports:
    """Binds and releases the ports, and returns them. That ensures that no other server is listening there."""
    wanted = {"--http-port": ports.http, "--grpc-port": ports.grpc, "--metrics-port": ports.metrics}
    with ExitStack() as held:
        listeners = [held.enter_context(listen(ports.host, port, flag)) for flag, port in wanted.items()]
        return Ports(ports.host, *(listener.getsockname()[1] for listener in listeners))


def wait_until_ready(process: Process, url: str, timeout: float) -> None:
    import urllib3  # imported late, since a no-op build launches nothing

    deadline = time.monotonic() + timeout
    # An open connection would delay the server's exit.
    with urllib3.PoolManager(retries=False, timeout=2, headers={"Connection": "close"}) as http:
        while time.monotonic() < deadline:
            process.require_alive()
            try:
                if http.request("GET", url).status == 200:
                    return
            except urllib3.exceptions.HTTPError:
                pass
            time.sleep(0.05)
    raise CheckError(
        f"{process.name} was not ready after {timeout:g} s:\n{explain(process.output.lines())}", "Raise --timeout."
    )
