"""NVIDIA's tritonserver as a child process, on the CPU, with this package's Python-based back ends."""

import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from triton_builder.core.errors import MachineError
from triton_builder.core.manifest import Manifest
from triton_builder.serving.api.with_triton import DRAIN, DRAIN_VARIABLE
from triton_builder.serving.launchers import embedded_install, embedded_numpy
from triton_builder.serving.launchers.base import GET_A_GPU, Launcher, Needs, Ports, Process, Server
from triton_builder.serving.launchers.embedded_backends import adapted_configs, write_backends
from triton_builder.serving.settings import server_environment
from triton_builder.system.processes import ending_of, removing, supervised
from triton_builder.system.requirements import require_installed


class Embedded(Launcher):
    kind = "embedded"

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._home = embedded_install.home(cache)

    def require_meets(self, models: Mapping[str, Needs]) -> None:
        embedded_install.require_support()
        for name, needs in models.items():
            if needs.gpu:
                raise MachineError(f"{name} needs a GPU, and the embedded Triton runs on the CPU", GET_A_GPU)
            if needs.python and not embedded_numpy.IS_AVAILABLE:
                raise MachineError(
                    f"{name} runs Python in the server, for which the embedded Triton needs Python 3.11 or 3.12, "
                    f"and this is {embedded_install.PYTHON}",
                    embedded_install.OTHER_PYTHON,
                )
        require_installed({name: needs.requirements for name, needs in models.items()})

    def prepare(self, models: Collection[Needs]) -> None:
        embedded_install.install(self._cache)
        if any(needs.python for needs in models):
            embedded_numpy.install(self._cache)

    @contextmanager
    def _start(
        self, repository: Path, manifests: Collection[Manifest], arguments: list[str], ports: Ports, grace: int
    ) -> Iterator[Server]:
        shared_memory = f"triton_builder_{uuid.uuid4().hex}_"
        command = [
            str(self._home / embedded_install.SERVER / "bin/tritonserver"),
            "--model-repository=models",
            "--backend-directory=./backends",
            f"--backend-config=python,shm-region-prefix-name={shared_memory}",
            f"--http-address={ports.host}",
            f"--http-port={ports.http}",
            f"--grpc-address={ports.host}",
            f"--grpc-port={ports.grpc}",
            f"--metrics-address={ports.host}",
            f"--metrics-port={ports.metrics}",
            "--allow-gpu-metrics=false",
            "--pinned-memory-pool-byte-size=0",
            *arguments,
        ]
        folder = Path(tempfile.mkdtemp(prefix="triton-builder-"))
        with removing(folder, Path("/dev/shm", shared_memory)):  # a Triton that is killed leaves its regions
            # Triton pastes paths into a shell command unquoted, so it is given plain names that link to the real ones.
            _link_repository(repository, folder / "models")
            (folder / "backends").mkdir()
            (folder / "backends/python").symlink_to(self._home / embedded_install.SERVER / "backends/python")
            write_backends(folder / "backends")  # those in the cache may be from another version of this package
            (folder / "libraries").symlink_to(self._home / embedded_install.LIBRARIES)
            python = Path(sys.executable).parent
            if embedded_numpy.IS_AVAILABLE and any(repository.glob("*/*/model.py")):
                python = embedded_numpy.make_environment(folder / "python", self._cache)
            environment = _environment(folder, python) | server_environment(manifests)
            environment[DRAIN_VARIABLE] = str(folder / "drain")
            with supervised(command, cwd=folder, env=environment, grace=grace) as (child, output):
                process = Process("Triton", lambda: ending_of(child), output, child.pid)
                try:
                    yield Server(self.kind, *ports.urls(), [process])
                finally:
                    if grace:
                        subprocess.run(DRAIN, env=environment, check=False)


def _link_repository(repository: Path, link: Path) -> None:
    if not (configs := adapted_configs(repository)):
        link.symlink_to(repository)
        return
    link.mkdir()
    for model in repository.iterdir():
        if model.name not in configs:
            (link / model.name).symlink_to(model)
            continue
        (link / model.name).mkdir()
        (link / model.name / "config.pbtxt").write_bytes(configs[model.name])
        for path in [path for path in model.iterdir() if path.name != "config.pbtxt"]:
            (link / model.name / path.name).symlink_to(path)


def _environment(folder: Path, python: Path) -> dict[str, str]:
    def ahead_of(variable: str, *entries: object) -> str:
        return os.pathsep.join(str(entry) for entry in (*entries, os.environ.get(variable)) if entry)

    libpython = embedded_install.find_libpython()
    return os.environ | {
        # A back end's interpreter takes its packages from the first python3 on PATH, and ignores PYTHONPATH.
        "PATH": ahead_of("PATH", python),
        "LD_LIBRARY_PATH": ahead_of("LD_LIBRARY_PATH", folder / "libraries", libpython and libpython.parent),
        "CUDA_VISIBLE_DEVICES": "",
    }
