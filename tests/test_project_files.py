"""Facts that stand in two files agree, and the Makefile chooses as it says."""

import http.server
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


@pytest.mark.parametrize("failing", ["none", "test-gpu"])
def test_make_gpu_runs_every_step_and_leaves_a_report(tmp_path, failing):
    for name in ("nvidia-smi", "python", "triton-builder", "make", "cat"):
        script = f'#!/bin/sh\necho ran {name} "$@"\n[ "$2" != {failing} ]'
        (tmp_path / name).write_text('#!/bin/sh\n/bin/cat "$@" 2>/dev/null; true' if name == "cat" else script)
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "BIN": tmp_path, "MAKE": "make"}
    done = subprocess.run([ROOT / "tests/prove_gpu.sh"], cwd=tmp_path, env=env, capture_output=True)
    report = (tmp_path / "gpu-report.txt").read_text()
    assert (done.returncode, "FAILED run the GPU tests" in report) == ((0, False) if failing == "none" else (1, True))
    assert "ran triton-builder build --in-container --target gpu" in report
    assert "passed build and validate the image" in report
