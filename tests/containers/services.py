"""Private container engines, a registry, and a base image that needs no registry."""

import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import psutil
import pytest
import urllib3
import yaml

from helpers import ROOT, running, wait_for
from triton_builder.serving.api.settings import REQUIREMENTS as API_REQUIREMENTS
from triton_builder.serving.launchers.embedded_install import REQUIREMENT
from triton_builder.serving.launchers.embedded_numpy import REQUIREMENT as NUMPY_1
from triton_builder.system.digests import digest_of
from triton_builder.system.processes import supervised

USER, PASSWORD = "ci", "not-for-logs-or-layers"
BRIDGE = "triton-builder0"
ENGINES = ["docker", "podman"]
# For a test of what an image holds, which is the same on any engine. pytest groups tests by the index of their
# parameter, so with any engine but the first, it would start the engines again for each such test.
on_one_engine = pytest.mark.parametrize("engine", ENGINES[:1], indirect=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def service(command, folder, address, **env):
    def answers():
        assert process.poll() is None, output.lines()
        with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as probe:
            return probe.connect_ex(address) == 0

    with supervised(command, cwd=folder, env=os.environ | env, grace=30) as (process, output):
        wait_for(answers)
        yield


def end_leftovers(folder):
    """Podman cleans up five minutes after an exec, from a daemon of its own, and that would mount its storage again."""
    while left := [
        process
        for process in psutil.process_iter(["cmdline"])
        if any(f"{folder}/" in word for word in process.info["cmdline"] or ())
    ]:
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda: not running(left))


@contextmanager
def engine_folder():
    with tempfile.TemporaryDirectory(prefix="engine-") as folder:  # short: it holds sockets
        try:
            yield Path(folder)
        finally:
            end_leftovers(folder)
            for mount in reversed(psutil.disk_partitions(all=True)):
                if mount.mountpoint.startswith(folder):
                    subprocess.run(["umount", "--lazy", mount.mountpoint], check=False)


@contextmanager
def podman(registry):
    with engine_folder() as folder:
        # Its defaults want more than a sandbox allows: high ulimits, systemd, and crun's cgroup layout.
        (folder / "containers.conf").write_text(
            '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]\nlog_driver = "k8s-file"\n'
            '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\n'
            f'events_logger = "file"\ntmp_dir = "{folder}/tmp"\n'
        )
        (folder / "registries.conf").write_text(f'[[registry]]\nlocation = "{registry}"\ninsecure = true\n')
        url = f"unix://{folder}/socket"
        command = ["podman", f"--root={folder}/root", f"--runroot={folder}/run", "system", "service", "--time=0", url]
        configs = {
            "CONTAINERS_CONF": f"{folder}/containers.conf",
            "CONTAINERS_REGISTRIES_CONF": f"{folder}/registries.conf",
        }
        with service(command, folder, f"{folder}/socket", **configs):
            yield url


@contextmanager
def docker(registry):
    # A bridge of its own and no firewall rules, so that another daemon on this machine is not disturbed.
    subprocess.run(["ip", "link", "delete", BRIDGE], capture_output=True, check=False)
    for change in (
        f"link add {BRIDGE} type bridge",
        f"address add 192.168.231.1/24 dev {BRIDGE}",
        f"link set {BRIDGE} up",
    ):
        subprocess.run(["ip", *change.split()], check=True)
    try:
        with engine_folder() as folder:
            url = f"unix://{folder}/socket"
            config = {
                "hosts": [url],
                "data-root": f"{folder}/root",
                "exec-root": f"{folder}/run",
                "pidfile": f"{folder}/pid",
                "containerd-namespace": folder.name.replace("_", "0"),
                "bridge": BRIDGE,
                "insecure-registries": [registry],
            } | dict.fromkeys(["iptables", "ip-forward", "ip-masq"], False)
            (folder / "daemon.json").write_text(json.dumps(config))
            with service(["dockerd", "--config-file=daemon.json"], folder, f"{folder}/socket"):
                yield url
    finally:
        subprocess.run(["ip", "link", "delete", BRIDGE], check=True)


@dataclass
class Registry:
    address: str
    docker_config: Path  # a DOCKER_CONFIG folder that is logged in

    def get(self, path):
        headers = urllib3.make_headers(basic_auth=f"{USER}:{PASSWORD}")
        kinds = "application/vnd.docker.distribution.manifest.v2+json, application/vnd.oci.image.manifest.v1+json"
        return urllib3.request("GET", f"http://{self.address}/v2/{path}", headers=headers | {"Accept": kinds})

    def layers(self, name, tag):
        return [layer["digest"] for layer in self.get(f"{name}/manifests/{tag}").json()["layers"]]


@contextmanager
def registry():
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        address = f"127.0.0.1:{port}"
        subprocess.run(["htpasswd", "-Bbc", folder / "users", USER, PASSWORD], check=True, capture_output=True)
        config = {
            "version": 0.1,
            "http": {"addr": address},
            "storage": {"filesystem": {"rootdirectory": f"{folder}/data"}},
            "auth": {"htpasswd": {"realm": "tests", "path": f"{folder}/users"}},
        }
        (folder / "registry.yaml").write_text(yaml.safe_dump(config))
        login = {"auth": base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}
        (folder / "config.json").write_text(json.dumps({"auths": {address: login}}))
        with service(["docker-registry", "serve", "registry.yaml"], folder, ("127.0.0.1", port)):
            yield Registry(address, folder)


def python_base():
    """Debian with Python, whose pip is offline and finds every wheel that the images ask for."""
    assert sys.version_info[:2] == (3, 11), "the wheels are collected for the Python of Debian 12"
    lists = [ROOT / "constraints.txt", ROOT / "docker/builder-requirements.txt"]
    packages = ["torch", "transformers", *API_REQUIREMENTS]  # all but torch are for a task
    digest = digest_of([REQUIREMENT, NUMPY_1, *packages, *(path.read_text() for path in lists)])[:12]
    archive = platformdirs.user_cache_path("triton-builder-tests", ensure_exists=True) / f"base-{digest}.tar"
    if archive.exists():
        return archive
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        root, pip = Path(scratch, "root"), [sys.executable, "-m", "pip", "wheel", "--quiet"]
        for command in (
            ["debootstrap", "--variant=minbase", "--include=python3,python3-pip,libpython3.11", "bookworm", root],
            [*pip, "--wheel-dir", root / "wheels", "--constraint", lists[0], "--requirement", lists[1], *packages],
            [*pip, "--wheel-dir", root / "wheels", "--no-deps", REQUIREMENT, NUMPY_1],
        ):
            subprocess.run(command, check=True)
        (root / "etc/pip.conf").write_text(
            "[global]\nno-index = true\nfind-links = /wheels\n[install]\ncompile = false\n"
        )
        subprocess.run(
            ["tar", "-C", root, "--exclude=*.deb", "--exclude=*_Packages", "-cf", f"{scratch}/base.tar", "."],
            check=True,
        )
        for outdated in archive.parent.glob("base-*.tar"):
            outdated.unlink()
        return Path(scratch, "base.tar").rename(archive)


COMPOSE = ["docker-compose", "--project-name=triton-builder-tests", "--file", ROOT / "docker/compose.yaml"]


@contextmanager
def composed(image, repository):
    """Yields the published ports by their variables, once Triton is ready."""
    ports = {f"{protocol}_PORT": str(free_port()) for protocol in ("HTTP", "GRPC", "METRICS", "API")}
    environment = os.environ | ports | {"TRITON_IMAGE": image, "MODEL_REPOSITORY": str(repository)}
    try:
        subprocess.run([*COMPOSE, "up", "--detach"], env=environment, check=True)
        wait_for(lambda: _is_ready(ports["HTTP_PORT"]))
        yield ports
    finally:
        subprocess.run([*COMPOSE, "down", "--timeout=0"], env=environment, check=True)


def _is_ready(port):
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"http://127.0.0.1:{port}/v2/health/ready", retries=False).status == 200
    return False
