"""Facts that stand in two files agree, and the Makefile chooses as it says."""

import http.server
import importlib
import json
import os
import re
import subprocess
import sys
import threading
import tomllib

import pytest

from helpers import ROOT
from triton_builder.core.releases import DEFAULT_RELEASE
from triton_builder.system.containers.recipes import PYTHON_IMAGE

PYTHON = sys.executable


def test_the_builder_image_has_every_dependency_but_torch():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = (ROOT / "docker/builder-requirements.txt").read_text().splitlines()[1:]
    assert listed == [dependency for dependency in dependencies if not dependency.startswith("torch")]


def test_the_default_bases_are_the_tools():
    text = "".join(path.read_text() for path in (ROOT / "docker").iterdir())
    assert set(re.findall(r"nvidia/\w+:([\d.]+)-py3", text)) == {DEFAULT_RELEASE}
    assert f"ARG BASE={PYTHON_IMAGE}\n" in text


@pytest.mark.parametrize(("gpu", "engine"), [(True, True), (True, False), (False, True)])
def test_build_repo_goes_into_a_container_given_a_gpu_and_an_engine(tmp_path, gpu, engine):
    class Version(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if engine else 500)
            self.end_headers()
            self.wfile.write(json.dumps({"ApiVersion": "1.41", "Version": "1"}).encode())

    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {int(not gpu)}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    with http.server.HTTPServer(("127.0.0.1", 0), Version) as server:
        threading.Thread(target=server.serve_forever).start()
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "DOCKER_HOST": f"tcp://127.0.0.1:{server.server_port}"}
        done = subprocess.run(
            ["make", "-n", "build-repo", f"VENV={sys.prefix}"], cwd=ROOT, env=env, capture_output=True
        )
        server.shutdown()
    assert b"triton-builder build" in done.stdout
    assert (b"--in-container" in done.stdout) == (gpu and engine)


def make_gpu(folder, failing):
    """Runs the script on programs that only echo. Those whose command line holds `failing` fail."""
    for name in ("nvidia-smi", "python", "triton-builder", "make"):
        (folder / name).write_text(f'#!/bin/sh\necho ran {name} "$@"\ncase "{name} $*" in *"{failing}"*) exit 1; esac')
    (folder / "cat").write_text('#!/bin/sh\n/bin/cat "$@" 2>/dev/null; true')
    for program in folder.iterdir():
        program.chmod(0o755)
    env = {"PATH": f"{folder}:{os.defpath}", "BIN": folder, "MAKE": "make"}
    done = subprocess.run([ROOT / "tests/prove_gpu.sh"], cwd=folder, env=env, capture_output=True)
    return done.returncode, (folder / "gpu-report.txt").read_text()


@pytest.mark.parametrize("failing", ["nothing", "pip install"])
def test_make_gpu_runs_every_step_and_leaves_a_report(tmp_path, failing):
    status, report = make_gpu(tmp_path, failing)
    assert (status, "FAILED install the server's TensorRT" in report) == (
        (0, False) if failing == "nothing" else (1, True)
    )
    assert "ran triton-builder build --in-container --target gpu" in report
    assert "passed build and validate the image" in report


@pytest.mark.parametrize(
    ("failing", "last_step", "lack"),
    [("nvidia-smi", "collect the GPU tests", "an NVIDIA GPU"), ("connect", "run the GPU tests", "Docker or Podman")],
)
def test_make_gpu_goes_as_far_as_the_machine_allows(tmp_path, failing, last_step, lack):
    status, report = make_gpu(tmp_path, failing)
    assert status == 1
    assert re.search(rf"passed {last_step} .*\nSTOPPED: .* needs {lack}", report)


def test_build_repo_installs_nothing_for_developers(tmp_path):
    env = {"PATH": os.environ["PATH"]}
    planned = subprocess.check_output(["make", "-n", "build-repo", f"VENV={tmp_path}"], cwd=ROOT, env=env, text=True)
    assert re.findall(r"--editable '\.\[(.*)]'", planned) == ["huggingface,s3"]


def test_every_benchmark_imports():
    """They take too long to run with the tests, so a renamed class would break one unseen."""
    names = [path.stem for path in (ROOT / "benchmarks").glob("*.py") if path.stem != "bare_export"]
    done = subprocess.run([PYTHON, "-c", f"import {', '.join(names)}"], cwd=ROOT / "benchmarks", capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


class TestMakeVenv:
    @pytest.fixture
    def tool(self, tmp_path, monkeypatch):
        """As under a python3 that is too new, with nothing else on PATH."""
        monkeypatch.syspath_prepend(ROOT / "tools")
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(sys, "argv", ["make_venv.py", str(tmp_path / "venv")])
        monkeypatch.setattr(sys, "executable", "/bin/false")
        return importlib.import_module("make_venv")

    def program(self, path, script):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}")
        path.chmod(0o755)

    def test_a_shim_that_fails_does_not_hide_a_later_python(self, tool, tmp_path, monkeypatch):
        self.program(tmp_path / "shims/python3.11", "exit 127")
        self.program(tmp_path / "bin/python3.11", f'exec {PYTHON} "$@"')
        monkeypatch.setenv("PATH", f"{tmp_path}/shims:{tmp_path}/bin")
        assert list(filter(tool.fits, tool.installed_pythons())) == [f"{tmp_path}/bin/python3.11"]

    def test_uv_is_asked_if_there_is_none(self, tool, tmp_path):
        self.program(tmp_path / "uv", f'echo "$@" >> {tmp_path}/asked; [ $2 = install ] || echo {PYTHON}')
        tool.main()
        assert (tmp_path / "asked").read_text().startswith("python install --no-bin 3.12\n")
        assert (tmp_path / "venv/bin/pip").exists()

    def test_a_failed_download_says_what_to_install(self, tool, tmp_path):
        self.program(tmp_path / "uv", "exit 1")
        with pytest.raises(SystemExit, match=r"Python 3\.12 or 3\.11\nfix: Install"):
            tool.main()

    def test_an_environment_with_another_python_is_left_alone(self, tool, tmp_path):
        self.program(tmp_path / "venv/bin/python", "echo Python 3.13.1")
        with pytest.raises(SystemExit, match=r"has Python 3\.13\.1"):
            tool.main()
