"""The real server: starting it, failing to, and leaving nothing behind."""

import json
import os
import platform
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import triton_builder
from helpers import COMMAND, contents, running, wait_for
from triton_builder import CheckError, InputError, MachineError
from triton_builder.serving.launchers import embedded_install

pytestmark = pytest.mark.usefixtures("embedded")


def children():
    return running(psutil.Process().children(recursive=True))


def test_a_load_failure_shows_the_servers_reason_and_publishes_nothing(spec, repository):
    before = contents(repository)
    with pytest.raises(CheckError, match=r"failed to load 'm'.*invalid literal for int.*many"):
        triton_builder.build(spec, ["models.m.config.parameters.intra_op_thread_count=many"], server="embedded")
    assert contents(repository) == before
    assert not children()


def test_a_config_that_triton_refuses(repository):
    config = repository / "m/config.pbtxt"
    config.write_text(config.read_text().replace('name: "m"', 'name: "other"'))
    with (
        pytest.raises(CheckError, match="unexpected directory name 'm' for model 'other'"),
        triton_builder.serve(repository),
    ):
        pass


def test_a_time_out(repository):
    with pytest.raises(CheckError, match=r"not ready after 0\.01 s"):
        triton_builder.validate(repository, server="embedded", timeout=0.01)
    assert not children()


def test_a_port_that_is_taken(repository):
    with socket.create_server(("127.0.0.1", 0)) as other:
        serving = triton_builder.serve(repository, server="embedded", grpc_port=other.getsockname()[1])
        with pytest.raises(InputError, match="cannot listen"), serving:
            pass


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_serve_listens_on_loopback_and_leaves_no_process(repository, number, status):
    command = [*COMMAND, "serve", repository, "--server=embedded", "--http-port=0", "--grpc-port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as serve:
        try:
            urls = json.loads(serve.stdout.readline())
            family = psutil.Process(serve.pid).children(recursive=True)
            regions = {one.path for process in family for one in process.memory_maps() if "/dev/shm/" in one.path}
            sockets = [link for process in family for link in process.net_connections() if link.status == "LISTEN"]
        finally:
            serve.send_signal(number)
    assert serve.returncode == status
    listening = {f"{link.laddr.ip.removeprefix('::ffff:')}:{link.laddr.port}" for link in sockets}
    assert listening == {urls["http_url"], urls["grpc_url"], urls["metrics_url"]}
    assert urls["http_url"].startswith("127.0.0.1:")
    wait_for(lambda: not running(family))
    assert regions
    assert not list(filter(os.path.exists, regions))


@pytest.mark.parametrize(("program", "arguments"), [("tritonserver", []), ("worker.main", ["--no-cache"])])
def test_ctrl_c_during_a_build(spec, repository, program, arguments):
    before = contents(repository)

    def family_with_program():
        try:
            family = psutil.Process(build.pid).children(recursive=True)
            return any(program in " ".join(process.cmdline()) for process in family) and family
        except psutil.NoSuchProcess:
            return None

    command = [*COMMAND, "build", spec, "--server=embedded", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as build:
        family = wait_for(family_with_program)
        build.send_signal(signal.SIGINT)
        assert build.stderr.read().endswith("error: interrupted\n")
    assert build.returncode == 130
    assert not running(family)
    assert contents(repository) == before


@pytest.mark.parametrize(
    ("function", "answer", "complaint"), [("system", "Darwin", "Linux"), ("libc_ver", ("glibc", "2.31"), "glibc 2.35")]
)
def test_a_machine_that_cannot_run_it_is_told_what_to_use(spec, monkeypatch, function, answer, complaint):
    monkeypatch.setattr(platform, function, lambda: answer)
    with pytest.raises(MachineError, match=complaint) as caught:
        triton_builder.build(spec, server="embedded")
    assert "--server docker" in caught.value.fix


def test_a_wheel_with_another_digest_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setitem(embedded_install.WHEEL_SHA256, platform.machine(), "0" * 64)
    with pytest.raises(MachineError, match="not the file that NVIDIA published"):
        embedded_install.install(tmp_path)
    assert not list((tmp_path / "server").iterdir())


def test_the_installers_need_only_the_standard_library():
    """A slim image runs them before it has any package."""
    imports = "from triton_builder.serving.launchers import embedded_install, embedded_numpy"
    subprocess.run([sys.executable, "-S", "-c", imports], cwd=triton_builder.__path__[0] + "/..", check=True)
