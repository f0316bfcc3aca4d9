"""Builds on a real Ray cluster of two nodes."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest

from helpers import CODEC_MODELS, COMMAND, contents, run, wait_for, write_spec
from triton_builder import MachineError
from triton_builder.pipeline.executors.ray.connection import connected
from triton_builder.system.cache.shared import URL
from triton_builder.system.processes import supervised

pytestmark = pytest.mark.ray

ON_LOOPBACK = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
NOTE_THE_NODE = """
import os, time
import posix
if node := posix.environ.get(b"NODE"):  # unseen by the cache, which would tie each entry to its node
    with open({log!r}, "a") as log:
        print(node.decode(), os.getppid(), file=log)
"""


@pytest.fixture(scope="module")
def cluster():
    """The folder with its address and its nodes' caches. Its path is short, since sockets lie in it."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        # Without this file the head asks the clouds' metadata servers where it runs, even with usage statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        command = [sys.executable, str(Path(__file__).with_name("two_nodes.py")), name]
        with supervised(command, cwd=folder, env=os.environ | ON_LOOPBACK | {"HOME": name, "RAY_TMPDIR": name}) as (
            process,
            output,
        ):
            wait_for(lambda: (folder / "address").exists() or process.poll() is not None)
            assert process.poll() is None, output.lines()
            yield folder


@pytest.fixture
def ray(cluster, tmp_path, monkeypatch):
    """The arguments of a build on it."""
    settings = {URL: str(tmp_path / "shared"), "TRITON_BUILDER_CACHE": str(tmp_path / "cache")}
    for name, value in (ON_LOOPBACK | settings).items():
        monkeypatch.setenv(name, value)
    return ["--ray", (cluster / "address").read_text(), "--server=none", "--json"]


def add_code(spec, code):
    with (spec.parent / "model.py").open("a") as file:
        file.write(code)


def statuses_of(done):
    assert done.returncode == 0, done.stderr
    return {model["name"]: model["status"] for model in json.loads(done.stdout)["models"]}


def apart_from_the_plans_bytes(repository):
    """TensorRT-RTX makes other bytes of the same graph now and then, even within one process."""
    digests = re.compile(rb'(?<=\.plan": ")\w{64}|(?<="fingerprint": ")\w{64}')
    return {
        path: len(content) if path.suffix == ".plan" else content and digests.sub(b"", content)
        for path, content in contents(repository).items()
    }


def test_each_plan_is_built_on_its_type_and_the_repository_is_that_of_a_local_build(cluster, ray, tmp_path):
    top = {"gpus": ["A100", "L4"], "ensembles": {"roundtrip": ["encoder", "decoder"]}}
    spec = write_spec(
        tmp_path / "project", "Codec", CODEC_MODELS | {"again": CODEC_MODELS["encoder"] | {"precision": "bf16"}}, **top
    )
    assert (spec.parent / "Codec.safetensors").stat().st_size > 2**20, "too large to travel with the code"
    (spec.parent / ".env").write_text("TOKEN=1")
    assert set(statuses_of(run("build", spec, *ray)).values()) == {"built"}
    for kind, plan in {"A100": "model.sm80.rtx.plan", "L4": "model.sm89.rtx.plan"}.items():
        assert {path.name for path in (cluster / kind).rglob("*.plan")} == {plan}
    sent = {
        path.name for path in (cluster / "ray").rglob("*") if "working_dir_files" in path.parts and path.stat().st_size
    }
    assert sent & {"model.py", ".env", "Codec.safetensors"} == {"model.py"}

    alone = {URL: "", "TRITON_BUILDER_CACHE": str(tmp_path / "another cache")}
    local = run("build", spec, "--server=none", "--json", "--repository", tmp_path / "local", **alone)
    assert set(statuses_of(local).values()) == {"built"}
    on_ray, here = spec.parent / "model_repository", tmp_path / "local"
    assert contents(on_ray / "encoder") == contents(here / "encoder")
    assert apart_from_the_plans_bytes(on_ray) == apart_from_the_plans_bytes(here)

    again = run("build", spec, *ray)
    assert set(statuses_of(again).values()) == {"unchanged"}
    assert "Ray" not in again.stderr


def test_from_outside_the_cluster(cluster, ray, tmp_path):
    ray[1] = (cluster / "from outside").read_text()
    assert statuses_of(run("build", write_spec(tmp_path / "project", gpus=["L4"]), *ray)) == {"m": "built"}


@pytest.mark.parametrize(("place", "attempts"), [("start_specific_server", 4), ("_create_runtime_env", 1)])
def test_it_connects_again_only_if_the_heads_own_server_has_died(place, attempts):
    head = mock.Mock(**{"is_initialized.return_value": False, "exceptions.RayError": RuntimeError})
    head.init.side_effect = ConnectionAbortedError(f"Initialization failure from server: in {place}")
    with pytest.raises(MachineError, match=place), connected(head, "auto", {}):
        pass
    assert head.init.call_count == attempts


def test_the_step_of_a_killed_worker_is_run_again(ray, tmp_path):
    spec, log = write_spec(tmp_path / "project", gpus=["L4"]), tmp_path / "nodes.log"
    add_code(spec, NOTE_THE_NODE.format(log=str(log)) + f"    time.sleep(600 * (os.path.getsize({str(log)!r}) < 12))\n")
    with subprocess.Popen([*COMMAND, "build", spec, *ray], stdout=subprocess.PIPE) as build:
        try:
            worker = psutil.Process(int(wait_for(lambda: log.exists() and log.read_text().split())[1]))
            assert "ray::" in " ".join(worker.cmdline())
            worker.kill()
            assert json.loads(build.communicate(timeout=120)[0])["models"][0]["status"] == "built"
        finally:
            build.kill()
    assert [line.split()[0] for line in log.read_text().splitlines()] == ["L4", "L4"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["gpus=[L4, H100]"], "no node of the Ray cluster offers the GPU type H100; it has A100, L4"),
        (["gpus=[H100]", "--ray-wait=1"], "offers the GPU type H100"),
        (["gpus=[L4]", "--ray-wait=1", "--target=auto"], "nodes of the type L4 offer no GPU"),
        (["gpus=[L4]", "--target=gpu"], "nodes of the type L4 offer no GPU"),
    ],
)
def test_a_type_that_no_node_offers(ray, tmp_path, arguments, complaint):
    spec = write_spec(tmp_path / "project", models={"m": {"format": "tensorrt"}})
    done = run("build", spec, *arguments, *ray)
    assert (done.returncode, complaint in done.stderr) == (3, True), done.stderr


def test_a_file_that_did_not_travel_is_noticed_and_depends_on_sends_it(ray, tmp_path):
    spec = write_spec(tmp_path / "project")
    (tmp_path / "scale.txt").write_text("2")
    add_code(spec, "\ntry:\n    SCALE = float(open('../scale.txt').read())\nexcept OSError:\n    SCALE = 1\n")
    done = run("build", spec, *ray)
    assert (done.returncode, "reads ../scale.txt, which was not the same" in done.stderr) == (2, True), done.stderr
    assert statuses_of(run("build", spec, "sources.Plain.depends_on=[../scale.txt]", *ray)) == {"m": "built"}


def test_code_that_asks_whether_a_hidden_file_exists_does_not_build_another_model(ray, tmp_path):
    spec = write_spec(tmp_path / "project")
    (spec.parent / ".scale").write_text("2")
    add_code(spec, "\nimport os\nSCALE = open('.scale').read() if os.path.exists('.scale') else '1'\n")
    done = run("build", spec, *ray)
    assert (done.returncode, "reads .scale, which was not the same" in done.stderr) == (2, True), done.stderr


def test_code_that_asks_about_a_folder_which_stayed_does_not_build_another_model(ray, tmp_path):
    spec = write_spec(tmp_path / "project")
    (spec.parent / "data").mkdir()
    for name in (".rayignore", "doubled"):
        (spec.parent / "data" / name).touch()
    add_code(spec, "\nimport os\nSCALE = 1 + os.path.exists('data/doubled')\n")
    done = run("build", spec, *ray)
    assert (done.returncode, "reads data/doubled, which was not the same" in done.stderr) == (2, True), done.stderr


def test_a_failure_on_a_large_file_that_stayed_behind_names_it(ray, tmp_path):
    spec = write_spec(tmp_path / "project")
    (spec.parent / "vocab.json").write_text("[]" + " " * 2**20)
    add_code(spec, "\nimport json\njson.load(open('vocab.json'))\n")
    done = run("build", spec, *ray)
    assert (done.returncode, "JSONDecodeError" in done.stderr) == (2, True), done.stderr
    keeps_access_times = not os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOATIME
    assert ("reads vocab.json, which did not travel" in done.stderr) == keeps_access_times


def test_a_nodes_error_comes_back_with_its_status(ray, tmp_path):
    done = run("build", write_spec(tmp_path / "project"), "models.m.module=fcc", *ray)
    assert (done.returncode, "did you mean 'fc'" in done.stderr, "on the Ray node" in done.stderr) == (2, True, True)


def test_no_cluster_and_no_shared_cache(ray, tmp_path):
    spec = write_spec(tmp_path / "project")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = run("build", spec, "--server=none", f"--ray=127.0.0.1:{closed.getsockname()[1]}")
    assert (done.returncode, "no Ray cluster answers" in done.stderr) == (3, True)
    done = run("build", spec, *ray, **{URL: ""})
    assert (done.returncode, URL in done.stderr) == (2, True)
