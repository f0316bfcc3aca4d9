"""Real kills and a really full disk. Every published model stays whole, and the next build succeeds."""

import shlex
import subprocess
import time

import psutil
import pytest

import triton_builder
from helpers import COMMAND, contents, run, running, wait_for, write_spec
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.repository.safeguards import whole_models
from triton_builder.system.digests import Digests


def start(spec, *arguments, until):
    process = subprocess.Popen([*COMMAND, "build", spec, *arguments], stderr=subprocess.PIPE, text=True)
    assert any(until in line for line in process.stderr)
    return process


@pytest.mark.parametrize(
    ("step", "arguments"),
    [("exporting", ["--no-cache"]), ("starting Triton", []), ("replaying", []), ("publishing", [])],
)
def test_kill_9_at_each_step(spec, repository, tmp_path, step, arguments):
    with start(spec, "models.m.version=2", "--server=embedded", *arguments, until=step) as build:
        family = psutil.Process(build.pid).children(recursive=True)
        build.kill()
    wait_for(lambda: not running(family))
    assert list(whole_models(Repository(repository), Digests(tmp_path / "memo"))) == ["m"]
    triton_builder.build(spec, "models.m.version=2", server="none")
    assert (repository / "m/2/model.onnx").exists()


def test_kill_9_at_many_moments_of_publishing(spec, repository, tmp_path):
    for version in range(2, 10):
        with start(spec, f"models.m.version={version}", "--server=none", until="publishing") as build:
            time.sleep((version - 2) ** 2 / 2000)
            build.kill()
        assert [path.name for path in repository.iterdir()] == ["m"]
        assert list(whole_models(Repository(repository), Digests(tmp_path / "memo"))) == ["m"]
    assert triton_builder.build(spec, server="none").models[0].level == "checked"


def test_a_server_that_dies_during_validation(spec, repository):
    before = contents(repository)
    # The delay holds each request, so that validation is surely under way.
    with start(spec, "models.m.batching.max_queue_delay_us=2000000", "--server=embedded", until="replaying") as build:
        (server,) = [child for child in psutil.Process(build.pid).children() if child.name() == "tritonserver"]
        server.kill()
        assert "Triton was killed by SIGKILL" in build.stderr.read()
    assert build.returncode == 1
    assert contents(repository) == before
    assert triton_builder.build(spec, server="embedded").models[0].level == "served"


@pytest.mark.slow
@pytest.mark.parametrize("full", ["repository", "cache"])
def test_a_full_disk(tmp_path, full):
    """A 1 MB model, and a file system with 300 kB left for the second build, whose weights are half that size."""
    spec = write_spec(
        tmp_path, "Codec", {"m": {"module": "ballast", "inputs": {"x": {"dtype": "float32", "shape": [512]}}}}
    )
    (tmp_path / "small").mkdir()
    folders = {"repository": "repository", "cache": "cache", full: f"small/{full}"}
    build = shlex.join([*COMMAND, "build", str(spec), "--server=none", f"--repository={folders['repository']}"])
    script = f"""
        set -e
        export TRITON_BUILDER_CACHE={folders["cache"]}
        mount -t tmpfs -o size=8m none small
        {build}
        cp -r {folders["repository"]} before
        cat /dev/zero > small/filler 2> /dev/null || truncate -s -300K small/filler
        {build} models.m.precision=bf16 2> said || echo status $? >> said
        diff -r before {folders["repository"]}
        rm small/filler
        {build} models.m.precision=bf16
    """
    subprocess.run(["unshare", "--map-root-user", "--mount", "sh", "-c", script], cwd=tmp_path, check=True)
    said = (tmp_path / "said").read_text()
    assert "status 3" in said
    assert "no space" in said.lower()


def test_a_failing_input_is_replayed_by_the_command_that_the_error_prints(tmp_path):
    spec = write_spec(tmp_path / "my project", "LongBranch")
    failed = run("build", spec, "dims.seq.max=48", "--server=none")
    _, *replay = shlex.split(failed.stderr.partition("To try it again: ")[2])
    again = run(*replay)
    assert (failed.returncode, again.returncode) == (1, 1)
    assert "seq=42" in again.stderr
    code = spec.with_name("model.py")
    code.write_text(code.read_text().replace(" and python_only()", ""))
    assert "m now passes" in run(*replay).stdout
    assert not spec.with_name("model_repository").exists()
