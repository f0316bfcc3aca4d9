"""build --in-container."""

import contextlib
import json
import os
import subprocess

import pytest

import triton_builder
from helpers import COMMAND, save_weights, statuses
from triton_builder import InputError, MachineError
from triton_builder.formats import load_project
from triton_builder.pipeline.executors.container import ContainerExecutor
from triton_builder.pipeline.lookup import Caches
from triton_builder.pipeline.tasks import Policy, Task
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.system.cache.shared import URL
from triton_builder.system.cache.store import Cache

pytestmark = pytest.mark.containers


@pytest.fixture(autouse=True)
def _empty_caches(_checked_codec, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_BUILDER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))


def test_models_are_made_in_the_builder_and_validated_in_the_triton_container(
    spec, repository, triton_image, tmp_path, monkeypatch
):
    monkeypatch.setenv(URL, str(tmp_path / "shared"))
    with (spec.parent / "model.py").open("a") as code:
        code.write("import os\nassert os.path.isdir('/opt/triton-builder'), 'this is not the builder'\n")
    save_weights(tmp_path, "Codec", seed=9)
    outside = ["sources.Codec.checkpoint=../Codec.safetensors"]
    options = {"in_container": True, "builder_base": triton_image, "image": triton_image}
    report = triton_builder.build(spec, outside, **options)
    assert {(model.status, model.served.server) for model in report.models} == {("built", "docker")}
    assert read_manifest(repository / "decoder").plans[0].library == "tensorrt_rtx"
    assert set(statuses(triton_builder.build(spec, outside, **options)).values()) == {"unchanged"}

    monkeypatch.setenv("TRITON_BUILDER_CACHE", str(tmp_path / "second machine"))
    assert set(statuses(triton_builder.build(spec, outside, **options)).values()) == {"unchanged"}


def test_what_the_builder_writes_belongs_to_the_user(spec, triton_image, tmp_path, monkeypatch):
    """Only the container runs as the other user, so the folders that this process makes are handed to them."""
    cache, user = Cache(tmp_path / "cache"), (4321, 4322)
    (cache.folder / "scratch").mkdir(parents=True)
    subprocess.run(["chown", "-R", "{}:{}".format(*user), tmp_path], check=True)
    monkeypatch.setattr(cache, "scratch", lambda: contextlib.nullcontext(cache.folder))
    monkeypatch.setattr(os, "getuid", lambda: user[0])
    monkeypatch.setattr(os, "getgid", lambda: user[1])
    executor = ContainerExecutor(Caches(cache), triton_image, gpus=False)
    (outcome,) = executor.run(load_project(spec), [Task(("encoder",), None)], Policy())
    assert {(path.stat().st_uid, path.stat().st_gid) for path in outcome.result.folder.rglob("*")} == {user}


def test_a_failure_inside_keeps_its_message_and_kind(spec, triton_image):
    with pytest.raises(InputError, match=r"encoder: Codec has no 'encodr'; did you mean 'encoder'"):
        triton_builder.build(
            spec, ["models.encoder.module=encodr"], in_container=True, builder_base=triton_image, server="none"
        )


def test_a_requirement_that_cannot_be_installed(spec, triton_image):
    with pytest.raises(MachineError, match="No matching distribution found for absent-package"):
        triton_builder.build(
            spec, ["requirements=[absent-package]"], in_container=True, builder_base=triton_image, server="none"
        )


def test_an_engine_that_cannot_see_the_files(spec, triton_image, tmp_path):
    script = 'mount -t tmpfs none "$1" && export TRITON_BUILDER_CACHE="$1/cache" && shift && exec "$@"'
    (tmp_path / "private").mkdir()
    build = [*COMMAND, "build", spec, "--in-container", "--builder-base", triton_image, "--server=none", "--json"]
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", tmp_path / "private", *build], capture_output=True
    )
    assert done.returncode == 3
    assert "does not see this machine's files" in json.loads(done.stdout)["error"]["message"]
