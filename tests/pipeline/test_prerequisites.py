"""What a build needs is found, or fetched, before the first export."""

import importlib.metadata
import json
import os
import shutil

import pytest

import triton_builder
from helpers import levels, run, write_spec
from tiny_transformers import save_sentence_encoder
from triton_builder import MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.core.releases import find_release
from triton_builder.pipeline.gpu_runtime import gpu_runtime_requirement
from triton_builder.system.containers.gpu_support import require_gpu_runs

ECHO = """
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", one.inputs()[0].as_numpy())]) for one in requests]
"""


@pytest.fixture
def echo(tmp_path):
    inputs, outputs = {"x": {"dtype": "float32", "shape": [2]}}, {"y": {"dtype": "float32"}}
    model = {"format": "python", "code": "echo.py", "inputs": inputs, "outputs": outputs}
    (tmp_path / "echo.py").write_text(ECHO)
    (tmp_path / "builder.yaml").write_text(json.dumps({"target": "cpu", "models": {"echo": model}}))
    return tmp_path / "builder.yaml"


def test_missing_packages_are_named_together_before_any_export(tmp_path, monkeypatch, caplog):
    def version(name, real=importlib.metadata.version):
        return real("not-installed" if name in ("soundfile", "soxr") else name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    caplog.set_level("INFO")
    inputs = {"input_values": {"dtype": "float32", "shape": ["batch", "seq"]}}
    tasks = {"classify": {"model": "m", "processor": "processor"}}
    spec = write_spec(tmp_path, models={"first": {}, "m": {"inputs": inputs}}, tasks=tasks)
    (tmp_path / "processor").mkdir()
    (tmp_path / "processor/preprocessor_config.json").write_text("{}")
    with pytest.raises(MachineError, match="classify requires soundfile") as caught:
        triton_builder.build(spec, server="none")
    assert caught.value.fix == "pip install 'soxr>=0.3' 'soundfile>=0.12'"
    assert "importing torch" not in caplog.text
    findings = {finding.name: finding for finding in triton_builder.doctor(spec)}
    for name in ("audio tasks", f"packages for {spec}"):
        assert sorted(findings[name].fix.split()) == sorted(caught.value.fix.split())
    assert findings["Hugging Face models"].ok


def test_a_text_task_needs_no_audio_library(tmp_path):
    save_sentence_encoder(tmp_path / "net")
    spec = triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml").spec
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys\nsys.modules.update(soundfile=None, soxr=None)")
    done = run("build", spec, "--target=cpu", "--server=none", PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 0, done.stderr


def test_offline_downloads_no_server(echo, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_BUILDER_CACHE", str(tmp_path / "cache"))
    with pytest.raises(MachineError, match=r"nvidia-pytriton.* offline") as caught:
        triton_builder.build(echo, server="embedded", offline=True)
    assert "triton-builder fetch" in caught.value.fix


def test_offline_reaches_the_users_factory(tmp_path):
    spec = write_spec(tmp_path)
    with (tmp_path / "model.py").open("a") as code:
        code.write("import os, huggingface_hub\nassert huggingface_hub.is_offline_mode()\n")
        code.write("assert os.environ['USE_HUB_KERNELS'] == 'NO'\n")
    assert levels(triton_builder.build(spec, server="none", offline=True)) == {"m": "checked"}


def test_fetch_runs_a_factory_since_it_may_download(tmp_path):
    spec = write_spec(tmp_path)
    with (tmp_path / "model.py").open("a") as code:
        code.write("open('downloaded', 'w').close()\n")
    assert run("fetch", spec, "--server=none").returncode == 0
    assert (tmp_path / "downloaded").exists()


@pytest.mark.slow
def test_a_copy_of_what_fetch_names_builds_offline(echo, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_BUILDER_CACHE", str(tmp_path / "cache"))
    folder = triton_builder.fetch(echo, server="embedded").folders["TRITON_BUILDER_CACHE"]
    monkeypatch.setenv("TRITON_BUILDER_CACHE", os.fspath(shutil.move(folder, tmp_path / "elsewhere")))
    assert levels(triton_builder.build(echo, server="embedded", offline=True)) == {"echo": "served"}


@pytest.mark.parametrize(
    ("release", "version"), [("24.10", "1.22"), ("25.10", "1.23"), ("26.08", "1.28"), ("27.01", "1.28")]
)
def test_a_gpu_build_checks_graphs_with_the_servers_onnx_runtime(release, version):
    assert gpu_runtime_requirement(find_release(release)) == f"onnxruntime-gpu=={version}.*"


@pytest.mark.parametrize(
    ("release", "name", "capability", "cuda", "complaint"),
    [
        ("26.08", "Tesla V100-SXM2", "7.0", (12, 4), "needs compute capability 7.5"),
        ("24.10", "Tesla V100-SXM2", "7.0", (12, 4), None),
        ("26.08", "NVIDIA GeForce RTX 4090", "8.9", (12, 8), "driver 580"),
        ("25.06", "NVIDIA GeForce RTX 4090", "8.9", (12, 8), None),
        ("26.08", "NVIDIA L4", "8.9", (12, 2), None),
        ("26.08", "Tesla T4", "7.5", (11, 0), "driver 580"),
    ],
)
def test_the_card_and_the_driver_are_checked_before_a_pull(release, name, capability, cuda, complaint):
    arguments = find_release(release).server_image, Gpu(name=name, compute_capability=capability), cuda
    if complaint is None:
        assert require_gpu_runs(*arguments) is None
    else:
        with pytest.raises(MachineError, match=complaint):
            require_gpu_runs(*arguments)
