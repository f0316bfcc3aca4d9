"""These need an NVIDIA GPU and a CUDA build of torch. Without TensorRT, they use TensorRT-RTX if it supports the card.

Only those that serve on the GPU need a container engine. `--rehearse` runs the others on the CPU, as far as they can.
"""

import importlib.util
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

import triton_builder
from helpers import CODEC_MODELS, MASKED_INPUTS, X, ask, config_of, export, levels, save_weights, write_spec
from inline_models import SIGNAL, write
from tiny_transformers import SIZES, greedy_text, save_generator
from triton_builder import CheckError
from triton_builder.core.releases import find_release
from triton_builder.pipeline.gpu_runtime import install_gpu_runtime
from triton_builder.serving.client import RequestFailed
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.system.cache.store import Cache
from triton_builder.system.containers.engine import find_engine
from triton_builder.system.hardware import choose_gpu

pytestmark = pytest.mark.gpu

IDS = {"ids": {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 49]}}


@pytest.fixture
def target(request):
    return "cpu" if request.config.getoption("--rehearse") else "gpu"


@pytest.fixture
def gpu(target):
    if target == "cpu":
        pytest.skip("it cannot be rehearsed")
    return choose_gpu("gpu")


@pytest.fixture
def on_triton(target):
    """The arguments of a build that is validated on the target."""
    if target == "cpu":
        return {"target": "cpu", "server": "embedded"}
    if find_engine() is None:
        pytest.skip("only a container has a Triton that runs on a GPU")
    return {"target": "gpu", "in_container": True}


@pytest.fixture
def _either_tensorrt(target, tmp_path_factory, monkeypatch):
    """Triton cannot load TensorRT-RTX's plans, so a build never takes it on a GPU. Workers inherit this import path."""
    if target == "gpu" and importlib.util.find_spec("tensorrt") is None:
        capability = choose_gpu("gpu").compute_capability
        if not hasattr(importlib.import_module("tensorrt_rtx").ComputeCapability, "SM" + capability.replace(".", "")):
            pytest.skip(f"TensorRT is not installed, and TensorRT-RTX runs no plan on compute capability {capability}")
        folder = tmp_path_factory.mktemp("tensorrt")
        (folder / "tensorrt.py").write_text("import sys, tensorrt_rtx\nsys.modules[__name__] = tensorrt_rtx\n")
        monkeypatch.syspath_prepend(folder)
        yield
        sys.modules.pop("tensorrt", None)  # or the next test would take it for an installed TensorRT
    else:
        yield


@pytest.fixture(params=["torchscript", "onnx", "tensorrt"])
def form(request):
    if request.param == "tensorrt":
        request.getfixturevalue("_either_tensorrt")
    return request.param


def checked(spec, target, *overrides):
    """Returns the manifests of a build that needs no server, each of which was checked on the target."""
    report = triton_builder.build(spec, overrides, target=target, server="none")
    manifests = {model.name: read_manifest(report.repository / model.name) for model in report.models}
    for manifest in manifests.values():
        assert manifest.level == "checked"
        assert manifest.task or manifest.gpu == choose_gpu(target)
    return manifests


def draft_generator(folder, form="onnx"):
    """Returns the spec, and the model with its tokenizer."""
    settings = SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.2}
    original = save_generator(folder / "net", "LlamaForCausalLM", **settings)
    return triton_builder.init(folder / "net", folder / "builder.yaml", format=form).spec, original


def test_the_driver_and_torch_see_the_same_card(gpu):
    assert gpu.name == torch.cuda.get_device_name()
    assert gpu.compute_capability == "{}.{}".format(*torch.cuda.get_device_capability())


@pytest.mark.usefixtures("_either_tensorrt")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_plan_is_run_in_each_of_its_profiles(tmp_path, gpu, precision):
    if lack := gpu.why_lacks(precision):
        pytest.skip(lack)
    profiles = [{"batch": {"max": 2}}, {"batch": {"min": 2}}]
    model = {"format": "tensorrt", "precision": precision, "inputs": MASKED_INPUTS, "profiles": profiles}
    report = triton_builder.build(write_spec(tmp_path, "Masked", {"m": model}), target="gpu", server="none")
    manifest = read_manifest(report.repository / "m")
    assert (manifest.plans[0].gpu, manifest.plans[0].level) == (gpu, "checked")
    assert {check.profile for check in manifest.checks if check.sizes["batch"] == 2} == {0, 1}
    assert config_of(report.repository / "m").instance_group[0].profile == ["0", "1"]
    assert [path.name for path in (report.repository / "m/1").iterdir()] == ["model.plan"]


@pytest.fixture
def _full_tensorrt(_either_tensorrt):
    if importlib.import_module("tensorrt").__name__ != "tensorrt":
        pytest.skip("TensorRT-RTX lacks this")


@pytest.mark.usefixtures("gpu", "_full_tensorrt")
def test_a_plan_whose_output_size_depends_on_the_data(tmp_path, gpu):
    record = export(write_spec(tmp_path, "Selects", {"m": {"format": "tensorrt"}}), gpu=gpu).record
    assert max(check.errors["output"] for check in record.checks) == 0


@pytest.mark.usefixtures("gpu", "_full_tensorrt")
def test_settings_and_the_timing_cache(tmp_path, gpu):
    if lack := gpu.why_lacks("bf16"):  # which came with Ampere, as that level did
        pytest.skip(lack)
    settings = {"workspace": "256MiB", "version_compatible": True, "hardware_compatibility": "ampere_plus"}
    export(write_spec(tmp_path, "Plain", {"m": {"format": "tensorrt", "tensorrt": settings}}), gpu=gpu)
    assert [path.stat().st_size > 0 for path in (tmp_path / "cache/timings").iterdir()] == [True]


@pytest.mark.usefixtures("_either_tensorrt")
def test_a_wrong_plan_is_refused(tmp_path, gpu):
    with pytest.raises(CheckError, match="'seq'"):
        export(write_spec(tmp_path, "LongBranch", {"m": {"format": "tensorrt"}}), gpu=gpu)


@pytest.mark.parametrize("built_on", ["cpu", "gpu"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchscript_runs_on_either_device(tmp_path, gpu, built_on, device):
    entry, x = export(write_spec(tmp_path, "Positions"), gpu=choose_gpu(built_on)), torch.randn(2, 6, 8)
    got = torch.jit.load(entry.folder / "artifact/model.pt", map_location=device)(x.to(device))
    torch.testing.assert_close(got.cpu(), save_weights(tmp_path, "Positions")(x))


def test_plans_and_convolutions_are_served_in_exact_fp32(tmp_path, on_triton):
    """In NVIDIA's containers. In TF32, the errors would be above this tolerance."""
    common = {"module": "ballast", "inputs": {"x": X | {"shape": ["batch", 512]}}, "tolerance": 2e-5}
    models = {
        "plan": common | {"format": "tensorrt", "tensorrt": {"version_compatible": True}},
        "graph": common | {"format": "onnx"},
        "traced": CODEC_MODELS["encoder"] | {"tolerance": 2e-5},
    }
    report = triton_builder.build(write_spec(tmp_path, "Codec", models), **on_triton)
    assert levels(report) == dict.fromkeys(models, "served")


def test_a_device_side_assert_ends_the_build(tmp_path, gpu):
    inputs = {"ids": {"dtype": "int64", "shape": ["batch", "seq"], "range": [50, 99]}}
    with pytest.raises(CheckError, match="nothing else was tried"):
        triton_builder.build(write_spec(tmp_path, "Tied", {"m": {"inputs": inputs}}), target="gpu", server="none")


def test_state_is_carried_through_a_sequence(tmp_path, target, form):
    hidden = {"dtype": "float32", "shape": [2, "batch", 5]}
    model = {
        "format": form,
        "inputs": {"x": X, "h": hidden, "c": hidden},
        "outputs": ["y", "next_h", "next_c"],
        "batch_axis": dict.fromkeys(["h", "c", "next_h", "next_c"], 1),
        "state": {"h": "next_h", "c": "next_c"},
    }
    manifest = checked(write_spec(tmp_path, "Recurrent", {"m": model}), target)["m"]
    assert manifest.contract.state == model["state"]


def test_a_decoder_runs_with_an_empty_cache(tmp_path, target, form):
    manifests = checked(draft_generator(tmp_path, form)[0], target)
    assert any(check.sizes["past"] == check.sizes["recent"] == 0 for check in manifests["net"].checks)


@pytest.mark.usefixtures("_either_tensorrt")
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_plan_in_8_bits(tmp_path, target, precision):
    if lack := (gpu := choose_gpu(target)) and gpu.why_lacks(precision):
        pytest.skip(lack)
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).uniform(-1, 1, [300, 8]))
    inputs = {"x": {"dtype": "float32", "shape": ["batch", 8], "range": [-1, 1]}}
    model = {"format": "tensorrt", "precision": precision, "calibration": "data.npz", "inputs": inputs}
    manifest = checked(write_spec(tmp_path, "Perceptron", {"m": model | {"tolerance": 0.2}}), target)["m"]
    assert manifest.lowering.fp32_share < 0.5


BAD_ID_THEN_GOOD = """
import sys, torch
path, device, answer = sys.argv[1:]
if path.endswith(".onnx"):
    import onnxruntime
    provider = f"{device.upper()}ExecutionProvider"
    session = onnxruntime.InferenceSession(path, providers=[(provider, {"use_tf32": 0})])
    assert provider in session.get_providers()
    run = lambda ids: torch.from_numpy(session.run(None, {"ids": ids.cpu().numpy()})[0])
else:
    run = torch.jit.load(path, map_location=device) if path.endswith(".pt") else torch._inductor.aoti_load_package(path)
try:
    run(torch.full([1, 4], 50, device=device)).cpu()
except Exception:
    torch.save(run(torch.full([1, 4], 49, device=device)).cpu(), answer)
"""


@pytest.mark.parametrize("form", ["torchscript", "onnx", "aoti"])
def test_a_bad_token_id_is_refused_and_leaves_the_device_usable(tmp_path, cache, target, form):
    """In a process of its own, since an assertion in a kernel would fail every later test."""
    manifest = checked(write_spec(tmp_path, "Tied", {"m": {"format": form, "inputs": IDS}}), target)["m"]
    assert manifest.needs_gpu == (form == "aoti" and target == "gpu")
    (artifact,) = (tmp_path / "model_repository").glob("m*/1/model.*")
    has_own_runtime = form == "onnx" and target == "gpu"
    libraries = install_gpu_runtime(find_release(manifest.triton), Cache(cache)) if has_own_runtime else []
    arguments = artifact, "cuda" if target == "gpu" else "cpu", tmp_path / "answer.pt"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(libraries)}
    subprocess.run([sys.executable, "-c", BAD_ID_THEN_GOOD, *arguments], check=True, env=environment)
    expected = save_weights(tmp_path, "Tied")(torch.full([1, 4], 49))
    torch.testing.assert_close(torch.load(tmp_path / "answer.pt"), expected)


def test_rounding_that_fused_kernels_hide_is_refused(tmp_path, target):
    """fp16 cannot hold these positions. A fused kernel never rounds them, but a graph's first runs do."""
    inputs = SIGNAL | {"start": {"dtype": "int64", "shape": ["batch", 1], "range": [3000, 9000]}}
    positions = "positions = (start + torch.arange(x.shape[1], device=x.device)).to(x.dtype)"
    spec = write(tmp_path, inputs, positions, "return self.fc(x + positions[..., None].sin())", precision="fp16")
    with pytest.raises(CheckError, match="differs from PyTorch"):
        triton_builder.build(spec, target=target, server="none")


def test_a_graph_is_checked_on_each_device_that_may_serve_it(tmp_path, gpu):
    """ONNX Runtime's ReduceMax keeps NaN on a GPU, like PyTorch, but drops it on a CPU."""
    spec = write(tmp_path, SIGNAL, "return self.fc(x.amax(1).nan_to_num(0.0))", format="onnx")
    with pytest.raises(CheckError, match=r"(?s)right on the GPU, but not on a CPU.*NaN.*instances.kind: gpu"):
        checked(spec, "gpu")
    assert checked(spec, "gpu", "models.m.instances.kind=gpu")["m"].needs_gpu
    with pytest.raises(CheckError, match="the fp32 export differs from PyTorch"):
        checked(spec, "gpu", "models.m.instances.kind=cpu")


def test_attention_gives_zeros_for_a_query_that_sees_no_key(tmp_path, target):
    inputs = SIGNAL | {"mask": {"dtype": "int64", "shape": ["batch", "seq"], "mask": "attention"}}
    lines = [
        "query, steps = self.fc(x)[:, None], torch.arange(x.shape[1], device=x.device)",
        "is_hidden = (steps[:, None] < steps) | (mask[:, None, None] == 0)",
        "bias = torch.zeros_like(is_hidden, dtype=x.dtype).masked_fill(is_hidden, -torch.inf)",
        "return torch.nn.functional.scaled_dot_product_attention(query, query, query, bias)[:, 0]",
    ]
    manifest = checked(write(tmp_path, inputs, *lines, format="onnx"), target)["m"]
    assert any("padding at the start" in check.why for check in manifest.checks)


def test_masked_attention_over_shared_keys_holds_at_every_length(tmp_path, target):
    """The fused kernel of torch 2.11 is wrong at 65, so it cannot be the reference."""
    lines = [
        "query = torch.stack([x, -x], 1).repeat(1, 1, 1, 2)",
        "keys = self.fc(x).repeat(1, 1, 2)[:, None].expand(-1, 2, -1, -1)",
        "steps = torch.arange(x.shape[1], device=x.device)",
        "return torch.nn.functional.scaled_dot_product_attention(query, keys, keys, steps[:, None] >= steps)",
    ]
    dims = {"batch": {"min": 1, "opt": 2, "max": 4}, "seq": {"min": 4, "opt": 8, "max": 65}}
    manifest = checked(write(tmp_path, SIGNAL, *lines, dims=dims, format="onnx"), target)["m"]
    assert any(check.sizes["seq"] == 65 for check in manifest.checks)


@pytest.mark.parametrize("built_on", ["cpu", "gpu"])
def test_a_traced_size_goes_with_tensors_on_the_gpu(tmp_path, gpu, built_on):
    lines = [
        "size, steps = x.shape[1], torch.arange(20, device=x.device)",
        "places = torch.searchsorted(steps, size) + torch.bucketize(size, steps) + torch.isin(steps, size).sum()",
        "places = places + steps.cpu().clamp(max=size).sum().to(x.device)",
        "return (x * 20).clamp(max=size).repeat_interleave(size, 2) + x.quantile(1 / size, 1)[:, None, :1] + places",
    ]
    spec, x = write(tmp_path, SIGNAL, *lines), torch.randn(2, 6, 4)
    entry = export(spec, gpu=choose_gpu(built_on))
    got = torch.jit.load(entry.folder / "artifact/model.pt", map_location="cuda")(x.cuda())
    torch.testing.assert_close(got.cpu(), runpy.run_path(str(tmp_path / "model.py"))["Net"]()(x))


@pytest.mark.parametrize("form", ["torchscript", "onnx", "aoti"])
def test_triton_answers_a_good_token_id_after_a_bad_one(tmp_path, on_triton, form):
    report = triton_builder.build(write_spec(tmp_path, "Tied", {"m": {"format": form, "inputs": IDS}}), **on_triton)
    good = torch.full([1, 4], 49)
    with triton_builder.serve(report.repository) as server:
        with pytest.raises(RequestFailed):
            ask(server, "m", "output", ids=good + 1)
        (answer,) = ask(server, "m", "output", ids=good)
    torch.testing.assert_close(answer, save_weights(tmp_path, "Tied")(good))


@pytest.fixture
def _two_gpus(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")


@pytest.mark.usefixtures("_two_gpus")
def test_torchscript_runs_on_the_second_gpu(tmp_path, gpu):
    entry, x = export(write_spec(tmp_path, "Positions"), gpu=gpu), torch.randn(2, 6, 8)
    got = torch.jit.load(entry.folder / "artifact/model.pt", map_location="cuda:1")(x.to("cuda:1"))
    assert got.device == torch.device("cuda:1")
    torch.testing.assert_close(got.cpu(), save_weights(tmp_path, "Positions")(x))


@pytest.mark.parametrize("index", [0, 1])
def test_a_task_generates_with_its_cache_on_one_gpu(tmp_path, request, on_triton, target, index):
    if index:
        request.getfixturevalue("_two_gpus")
    spec, original = draft_generator(tmp_path)
    report = triton_builder.build(spec, ["tasks.generate.instances.gpus=[1]"] if index else [], **on_triton)
    for name in ("net", "generate", "generate.cache"):
        assert config_of(report.repository / name).instance_group[0].gpus == ([index] if target == "gpu" else [])
    answer = triton_builder.infer(report.repository, "generate", {"text_input": "The pier", "max_tokens": 20})
    assert answer.outputs["text_output"] == [[greedy_text(*original, "The pier", 20)]]
