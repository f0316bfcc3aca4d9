"""int8, keep_fp32 and TF32."""

import onnx
import pytest
import torch

import triton_builder
from helpers import X, config_of, export, load, write_spec
from triton_builder import InputError
from triton_builder.formats import load_project
from triton_builder.serving.repository.layout import Layout
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.serving.repository.origin import Origin

FLAT = {"x": X | {"shape": ["batch", 8]}}


def exported(tmp_path, factory="Perceptron", **keys):
    return export(write_spec(tmp_path, factory, {"m": {"format": "onnx", "inputs": FLAT, "precision": "int8"} | keys}))


def weights_of_type(entry, kind):
    graph = onnx.load(entry.folder / "artifact/model.onnx").graph
    return sorted(sorted(one.dims) for one in graph.initializer if one.data_type == kind and len(one.dims) == 2)


@pytest.mark.parametrize("opset", [13, 18, 21])
def test_an_int8_row_does_not_depend_on_the_others(tmp_path, opset):
    entry, x = exported(tmp_path, opset=opset), torch.randn(2, 8)
    model = load(entry)
    assert entry.record.unbatchable is None
    torch.testing.assert_close(model(x * torch.tensor([[1], [100]]))[0][:1], model(x[:1])[0])


def test_batching_is_off_if_rows_meet_only_in_the_artifact(tmp_path):
    assert exported(tmp_path, "ProductOverRows", precision="fp32").record.unbatchable is None
    assert "depends on the other rows" in exported(tmp_path, "ProductOverRows").record.unbatchable


@pytest.mark.parametrize("keys", [{}, {"inputs": {"x": X}}, {"opset": 21}], ids=["gemm", "matmul", "dynamo"])
def test_keep_fp32_under_int8_takes_the_names_of_sub_modules(tmp_path, keys):
    entry = exported(tmp_path, keep_fp32=["layers.0", "head"], **keys)
    assert weights_of_type(entry, onnx.TensorProto.FLOAT) == [[8, 16], [8, 32]]
    assert weights_of_type(entry, onnx.TensorProto.INT8) == [[16, 32], [32, 32]]


def test_keep_fp32_reaches_the_layers_of_a_list(tmp_path):
    entry = exported(tmp_path, precision="fp16", keep_fp32=["blocks"])
    assert weights_of_type(entry, onnx.TensorProto.FLOAT) == [[16, 32]]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"keep_fp32": ["norm"]}, "'norm' has no effect"),
        ({"keep_fp32": ["idle"]}, "'idle' has no effect"),
        ({"keep_fp32": ["idle"], "precision": "fp16"}, "'idle' has no effect"),
        ({"keep_fp32": ["haed"]}, "did you mean 'head'"),
        ({"module": "norm"}, "int8 would change nothing"),
    ],
)
def test_a_setting_without_effect_is_refused(tmp_path, keys, said):
    with pytest.raises(InputError, match=said):
        exported(tmp_path, **keys)


def test_the_reference_is_exact_whatever_the_image_and_the_factory_set(tmp_path, monkeypatch):
    for name in ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"):
        monkeypatch.setenv(name, "1")
    spec = write_spec(tmp_path, models={"m": {"format": "onnx"}, "fast": {"format": "onnx", "tf32": True}})
    with (tmp_path / "model.py").open("a") as code:
        code.write("""
import os
torch.set_float32_matmul_precision("high")

def exact(self, x):
    assert not (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
    assert "NVIDIA_TF32_OVERRIDE" not in os.environ
    return self.fc(x)

Plain.forward = exact
""")
    repository = triton_builder.build(spec, server="none").repository
    (cuda,) = config_of(repository / "m").optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})
    assert not config_of(repository / "fast").HasField("optimization")
    manifests = [read_manifest(repository / name) for name in ("m", "fast")]
    assert [(one.tf32, one.tolerance) for one in manifests] == [("off", 1e-3), ("on", 1e-2)]


@pytest.mark.parametrize("tf32", [False, True])
def test_a_traced_convolution_holds_its_own_tf32_setting(tmp_path, tf32):
    model = {"module": "encoder", "inputs": {"x": X | {"shape": ["batch", 3, "seq"]}}, "tf32": tf32}
    entry = export(write_spec(tmp_path, "Codec", {"m": model}))
    graph = torch.jit.load(entry.folder / "artifact/model.pt").inlined_graph
    assert [list(node.inputs())[-1].toIValue() for node in graph.findAllNodes("aten::_convolution")] == [tf32]
    assert entry.record.tf32 == ("on" if tf32 else "off")


@pytest.mark.parametrize(("other", "tf32", "leeway"), [("onnx", "server", None), ("tensorrt", "on", 1e-2)])
def test_where_only_the_server_can_turn_tf32_off_the_manifest_says_so(tmp_path, other, tf32, leeway):
    spec = write_spec(tmp_path, "Stateful", {"m": {"method": "last"}, "other": {"method": "last", "format": other}})
    layout = Layout(tmp_path, load_project(spec), Origin("gpu", False, "", {}), lambda *_: None)
    (manifest,) = layout.write("m", export(spec), {})
    assert (manifest.tf32, manifest.tolerance, manifest.leeway) == (tf32, 1e-3, leeway)
