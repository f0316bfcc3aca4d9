"""TorchScript and ONNX files as sources, with the spec that `init` writes for them."""

import contextlib

import onnx
import onnx.parser
import pytest
import torch
import yaml

import triton_builder
import zoo
from helpers import export, load, save_weights, write_spec
from triton_builder import InputError


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.fc = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 32)

    def forward(self, ids, scale):
        hidden = self.fc(self.embed(ids)) * scale
        return hidden, hidden.mean()


def drafted(folder, source, **changes):
    with contextlib.chdir(folder):
        (name,) = triton_builder.init(source).models
    spec = yaml.safe_load((folder / "builder.yaml").read_text())
    spec["models"][name] |= changes
    (folder / "builder.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return export(folder / "builder.yaml", name)


@pytest.fixture
def lookup(tmp_path):
    module, names = Lookup().eval(), {"input_names": ["ids.1", "in"], "output_names": ["/fc/Mul", "42nd"]}
    axes = {"ids.1": {0: "N", 1: "seq len"}}
    example = torch.zeros(2, 5, dtype=torch.int64), torch.tensor(2.0)
    torch.onnx.export(module, example, tmp_path / "net.onnx", dynamo=False, dynamic_axes=axes, **names)
    return module


@pytest.mark.parametrize(
    ("changes", "tolerance"), [({}, 1e-5), ({"format": "tensorrt", "precision": "fp16"}, 1e-2)], ids=["onnx", "plan"]
)
def test_an_onnx_file_with_awkward_names_and_scalars(tmp_path, lookup, changes, tolerance):
    entry = drafted(tmp_path, "net.onnx", **changes)
    assert [tensor.name for tensor in entry.record.contract.tensors] == ["ids_1", "in_", "fc_Mul", "tensor_42nd"]
    assert "range:\n        - 0\n        - 49" in (tmp_path / "builder.yaml").read_text()
    ids, scale = torch.randint(50, [3, 77]), torch.tensor([0.5])
    for got, want in zip(load(entry)(ids, scale), lookup(ids, scale), strict=True):
        assert torch.allclose(got, want, atol=tolerance)
    types = {weight.data_type for weight in onnx.load(entry.folder / "artifact/model.onnx").graph.initializer}
    assert (onnx.TensorProto.FLOAT16 in types) == bool(changes)


@pytest.mark.parametrize("data", ["net.onnx.data", "elsewhere"])
def test_a_change_to_external_data_alone_is_noticed(tmp_path, lookup, data):
    onnx.save(onnx.load(tmp_path / "net.onnx"), tmp_path / "net.onnx", save_as_external_data=True, location=data)
    spec = triton_builder.init(tmp_path / "net.onnx", tmp_path / "builder.yaml").spec
    before = (triton_builder.build(spec, server="none").repository / "net/1/model.onnx").read_bytes()
    (tmp_path / data).write_bytes(bytes(8) + (tmp_path / data).read_bytes()[8:])
    assert (triton_builder.build(spec, server="none").repository / "net/1/model.onnx").read_bytes() != before


@pytest.mark.parametrize("changes", [{"format": "torchscript"}, {"precision": "bf16"}, {"method": "encode"}])
def test_what_an_onnx_file_cannot_do(tmp_path, lookup, changes):
    with pytest.raises(InputError, match="ONNX file"):
        drafted(tmp_path, "net.onnx", **changes)


@pytest.mark.parametrize("changes", [{}, {"format": "onnx"}, {"precision": "fp16"}], ids=str)
@pytest.mark.parametrize("traced", [False, True])
def test_a_torchscript_file(tmp_path, traced, changes):
    module, x = zoo.Plain().eval(), torch.randn(3, 8)
    (torch.jit.trace(module, x) if traced else torch.jit.script(module)).save(tmp_path / "net.pt")
    entry = drafted(tmp_path, "net.pt", **changes)
    assert torch.allclose(load(entry)(x)[0], module(x), atol=1e-2 if "precision" in changes else 1e-5)
    assert "Compared with its source file" in entry.record.notes[0]


def test_a_trace_from_training_mode_is_refused(tmp_path):
    torch.jit.trace(torch.nn.BatchNorm1d(8), torch.randn(3, 8)).save(tmp_path / "net.pt")
    with pytest.raises(InputError, match="traced in training mode"):
        drafted(tmp_path, "net.pt")


def test_weights_alone_are_no_source(tmp_path):
    spec = write_spec(tmp_path, sources={"Plain": {"checkpoint": "Plain.safetensors"}})
    with pytest.raises(InputError, match="holds weights only"):
        export(spec)


def test_two_methods_of_one_scripted_file(tmp_path):
    module, x = save_weights(tmp_path, "Halves"), torch.randn(2, 6, 8)
    models = {name: {"method": name} for name in ("encode", "decode")}
    spec = write_spec(tmp_path, "Halves", models, sources={"Halves": {"checkpoint": "halves.pt"}})
    torch.jit.script(module).save(tmp_path / "halves.pt")
    repository = triton_builder.build(spec, server="none").repository
    for name in models:
        served = torch.jit.load(repository / name / "1/model.pt")
        torch.testing.assert_close(served(x), getattr(module, name)(x))
        assert sum(weight.numel() for weight in served.parameters()) == 72


def test_a_cached_graph_is_not_published_for_a_release_that_cannot_load_it(tmp_path):
    spec = write_spec(tmp_path, models={"m": {"format": "onnx"}}, sources={"Plain": {"checkpoint": "net.onnx"}})
    graph = '<ir_version: 10, opset_import: ["" : 22]> g (float[B, S, 8] x) => (float[B, S, 8] y) { y = Tanh (x) }'
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "net.onnx")
    triton_builder.build(spec, ["triton='25.03'"], server="none")
    with pytest.raises(triton_builder.CheckError, match="loads opsets up to 21"):
        triton_builder.build(spec, ["triton='24.08'"], server="none")
