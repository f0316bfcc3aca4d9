"""The flags and variables that a server gets."""

import os
import subprocess

import pytest
import yaml

import triton_builder
from helpers import ROOT
from triton_builder.core.contract import Dim
from triton_builder.core.evidence import Plan
from triton_builder.serving.repository.footprint import request_bytes
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.serving.settings import notes_on_server, server_environment, server_flags

COMPATIBLE = "--backend-config=tensorrt,version-compatible=true"


@pytest.fixture
def graph(repository):
    return read_manifest(repository / "m")


@pytest.fixture
def plan(graph):
    one = Plan(
        file="model.plan",
        library="tensorrt",
        library_version="11",
        level="checked",
        profiles=[],
        version_compatible=True,
        hardware_compatibility="ampere_plus",
    )
    contract = graph.contract.model_copy(update={"dims": graph.contract.dims | {"seq": Dim(min=1, opt=1, max=10**6)}})
    plan = graph.model_copy(update={"platform": "tensorrt_plan", "plans": [one], "target": "gpu", "contract": contract})
    return plan.model_copy(update={"request_bytes": request_bytes(plan)})


def test_flags_are_given_only_where_needed_and_known(graph, plan):
    assert server_flags([graph], "26.08") == notes_on_server([graph], "26.08")[0] == []
    assert server_flags([graph, plan], "25.05") == server_flags([plan], None) == [COMPATIBLE]
    assert server_flags([graph, plan], "25.06") == [COMPATIBLE, "--http-max-input-size=792000096"]
    assert COMPATIBLE in notes_on_server([plan], "26.08")[0][0]


def test_several_aoti_packages_load_in_turn_before_26_09(graph):
    package = graph.model_copy(update={"platform": "torch_aoti"})
    assert server_flags([package, package], "26.08") == ["--model-load-thread-count=1"]
    assert server_flags([package, package], "26.09") == server_flags([package, graph], "26.08") == []


def test_tf32_is_off_for_the_whole_server_unless_it_has_a_plan(graph, plan):
    assert server_environment([graph])["NVIDIA_TF32_OVERRIDE"] == "0"
    assert "NVIDIA_TF32_OVERRIDE" not in server_environment([graph, plan])


@pytest.mark.parametrize("kind", ["deployment", "kserve"])
def test_kubernetes_passes_them(repository, plan, kind):
    plan.model_copy(update={"shared_memory_bytes": 2**30}).write(repository / "m")
    text = yaml.safe_dump(triton_builder.manifests(repository, "models@sha256:" + "ab" * 32, kind=kind))
    assert all(word in text for word in (COMPATIBLE, "--http-max-input-size=", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"))
    assert "sizeLimit: 2048Mi" in text


def compose_command(repository, folder, usage):
    """Returns what the Compose file's script passes to a tritonserver whose --help prints `usage`."""
    (folder / "tritonserver").write_text(
        f'#!/bin/sh\n[ $1 = --help ] && echo {usage} || echo "$@" tf32=$NVIDIA_TF32_OVERRIDE'
    )
    (folder / "tritonserver").chmod(0o755)
    *shell, script = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["triton"]["command"]
    script = script.replace("$$", "$").replace(" /models/", f" {repository}/")
    return subprocess.run([*shell, script], env={"PATH": f"{folder}:{os.defpath}"}, text=True, capture_output=True)


@pytest.mark.parametrize(
    ("has_plan", "usage"), [(True, "--http-max-input-size"), (True, ""), (False, "--http-max-input-size")]
)
def test_the_compose_files_command_passes_them(repository, plan, tmp_path, has_plan, usage):
    if has_plan:
        plan.write(repository / "m")
    said = compose_command(repository, tmp_path, usage).stdout
    assert COMPATIBLE in said
    assert ("--http-max-input-size=" in said, "tf32=0" in said) == (has_plan and bool(usage), not has_plan)


def test_compose_adds_up_the_manifests_as_a_launch_does(repository, plan, tmp_path):
    sizes = {"platform": "torch_aoti", "shared_memory_bytes": 2**42, "thread_pool": "shared"}
    manifests = [
        plan.model_copy(update=sizes | {"name": "m", "cuda_pool_bytes": {0: 3 * 2**30, 1: 5}}),
        plan.model_copy(update=sizes | {"name": "n", "cuda_pool_bytes": {1: 7}, "request_bytes": 2**33}),
    ]
    for manifest in manifests:
        (repository / manifest.name).mkdir(exist_ok=True)
        manifest.write(repository / manifest.name)
    done = compose_command(repository, tmp_path, "--http-max-input-size")
    assert set(done.stdout.split()[2:-1]) == set(server_flags(manifests, "26.08"))
    assert "--cuda-memory-pool-byte-size=1:67108876" in done.stdout
    assert "enable-global-threadpool=1" in done.stdout
    manifests[0] = manifests[0].model_copy(update={"thread_pool": "own"})
    assert not any("threadpool" in flag for flag in server_flags(manifests, "26.08"))
    assert "SHM_SIZE=8194gb" in done.stderr
