"""These need an NVIDIA GPU, a CUDA build of torch and the `tensorrt` extra. Without them they fail."""

import pytest
import torch

import triton_builder
from helpers import CODEC_MODELS, MASKED_INPUTS, X, config_of, export, levels, save_weights, write_spec
from triton_builder import CheckError
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.system.hardware import choose_gpu

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return choose_gpu("gpu")


def test_the_driver_and_torch_see_the_same_card(gpu):
    assert gpu.name == torch.cuda.get_device_name()
    assert gpu.compute_capability == "{}.{}".format(*torch.cuda.get_device_capability())


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_plan_is_run_in_each_of_its_profiles(tmp_path, precision):
    profiles = [{"batch": {"max": 2}}, {"batch": {"min": 2}}]
    model = {"format": "tensorrt", "precision": precision, "inputs": MASKED_INPUTS, "profiles": profiles}
    report = triton_builder.build(write_spec(tmp_path, "Masked", {"m": model}), target="gpu", server="none")
    manifest = read_manifest(report.repository / "m")
    assert (manifest.plans[0].library, manifest.plans[0].level) == ("tensorrt", "checked")
    assert {check.profile for check in manifest.checks if check.sizes["batch"] == 2} == {0, 1}
    assert config_of(report.repository / "m").instance_group[0].profile == ["0", "1"]
    assert [path.name for path in (report.repository / "m/1").iterdir()] == ["model.plan"]


def test_a_plan_whose_output_size_depends_on_the_data(tmp_path, gpu):
    record = export(write_spec(tmp_path, "Selects", {"m": {"format": "tensorrt"}}), gpu=gpu).record
    assert max(check.errors["output"] for check in record.checks) == 0


def test_settings_and_the_timing_cache(tmp_path, gpu):
    settings = {"workspace": "256MiB", "version_compatible": True, "hardware_compatibility": "ampere_plus"}
    export(write_spec(tmp_path, "Plain", {"m": {"format": "tensorrt", "tensorrt": settings}}), gpu=gpu)
    assert [path.stat().st_size > 0 for path in (tmp_path / "cache/timings").iterdir()] == [True]


def test_a_wrong_plan_is_refused(tmp_path, gpu):
    with pytest.raises(CheckError, match="'seq'"):
        export(write_spec(tmp_path, "LongBranch", {"m": {"format": "tensorrt"}}), gpu=gpu)


@pytest.mark.parametrize("built_on", ["cpu", "gpu"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchscript_runs_on_either_device(tmp_path, built_on, device):
    entry, x = export(write_spec(tmp_path, "Positions"), gpu=choose_gpu(built_on)), torch.randn(2, 6, 8)
    got = torch.jit.load(entry.folder / "artifact/model.pt", map_location=device)(x.to(device))
    torch.testing.assert_close(got.cpu(), save_weights(tmp_path, "Positions")(x))


def test_plans_and_convolutions_are_served_in_exact_fp32(tmp_path):
    """In NVIDIA's containers. In TF32, the errors would be above this tolerance."""
    common = {"module": "ballast", "inputs": {"x": X | {"shape": ["batch", 512]}}, "tolerance": 2e-5}
    models = {
        "plan": common | {"format": "tensorrt", "tensorrt": {"version_compatible": True}},
        "graph": common | {"format": "onnx"},
        "traced": CODEC_MODELS["encoder"] | {"tolerance": 2e-5},
    }
    report = triton_builder.build(write_spec(tmp_path, "Codec", models), target="gpu", in_container=True)
    assert levels(report) == dict.fromkeys(models, "served")


def test_a_device_side_assert_ends_the_build(tmp_path):
    inputs = {"ids": {"dtype": "int64", "shape": ["batch", "seq"], "range": [50, 99]}}
    with pytest.raises(CheckError, match="nothing else was tried"):
        triton_builder.build(write_spec(tmp_path, "Tied", {"m": {"inputs": inputs}}), target="gpu", server="none")
