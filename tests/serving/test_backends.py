"""The embedded back ends bind and refuse as the native ones do."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

from triton_builder.serving.backends import onnx as onnx_backend
from triton_builder.serving.backends import torchscript as torchscript_backend
from triton_builder.serving.backends.base import Refusal


def tensors(*names, **fields):
    return [{"name": name, "data_type": "TYPE_FP32", "dims": [2]} | fields for name in names]


def load(backend, folder, inputs, outputs, max_batch_size=4):
    config = {"input": inputs, "output": outputs, "max_batch_size": max_batch_size}
    model = backend.TritonPythonModel()
    model.initialize({"model_config": json.dumps(config), "model_repository": str(folder), "model_version": "."})
    return model


def scripted(folder, code, inputs, outputs=None):
    module = torch.jit.script(type("Net", (torch.nn.Module,), {})())
    module.define(f"def forward(self, {code}\n")
    module.save(folder / "model.pt")
    return load(torchscript_backend, folder, inputs, outputs or tensors("y"))


def rows(*values):
    return np.float32([[value, value] for value in values])


@pytest.mark.parametrize(
    ("names", "difference"), [(("b", "a"), -4), (("p__1", "q__0"), -4), (("b", "other"), 4), (("p__1", "q"), 4)]
)
def test_torchscript_inputs_bind_by_name_then_index_then_order(tmp_path, names, difference):
    model = scripted(tmp_path, "a, b): return a - b", tensors(*names))
    assert model.run({names[0]: rows(5), names[1]: rows(1)})["y"][0, 0] == difference


@pytest.mark.parametrize(("names", "first"), [(("p__1", "q__0"), 2), (("p__1", "q"), 1)])
def test_torchscript_outputs_bind_by_index_then_order(tmp_path, names, first):
    model = scripted(tmp_path, "a): return a, a * 2", tensors("a"), tensors(*names))
    assert model.run({"a": rows(1)})[names[0]][0, 0] == first


@pytest.mark.parametrize(
    ("code", "inputs", "complaint"),
    [
        ("a, n: int): return a * n", tensors("a", "n"), "only tensors"),
        ("a, b): return a", tensors("a"), "expects 1 inputs, model provides 2"),
        ("a, b): return a", tensors("p__0", "q__2"), "gap"),
        ("a): return a", tensors("a", data_type="TYPE_BF16"), "unsupported datatype"),
    ],
)
def test_torchscript_refusals_at_load(tmp_path, code, inputs, complaint):
    with pytest.raises(Refusal, match=complaint):
        scripted(tmp_path, code, inputs)


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        ("{'y': a}", "flat tuple"),
        ("[a]", "flat tuple"),
        ("a, None", "flat tuple"),
        ("a.sum()", "scalar"),
        ("a.long()", "INT64"),
        ("a[:1]", "fewer rows"),
    ],
)
def test_torchscript_refusals_at_inference(tmp_path, result, complaint):
    model = scripted(tmp_path, f"a): return {result}", tensors("a"))
    with pytest.raises(Refusal, match=complaint):
        list(model.answer([{"a": rows(1)}, {"a": rows(2)}]))


def test_merged_requests_run_as_one_batch(tmp_path):
    model = scripted(tmp_path, "a): return a.cumsum(0)", tensors("a"))
    answers = model.answer([{"a": rows(1, 2)}, {"a": rows(4)}])
    assert [answer["y"][:, 0].tolist() for answer in answers] == [[1, 3], [7]]


@pytest.mark.parametrize(
    ("shape", "inputs", "outputs", "complaint"),
    [
        ("N,S", tensors("x"), tensors("y", dims=[-1]), None),
        ("N,S", tensors("x"), tensors("y"), "tensor 'y'"),
        ("N,2", tensors("x", dims=[-1]), tensors("y"), "tensor 'x'"),
        ("1,2", tensors("x"), tensors("y"), "tensor 'x'"),
        ("N,2", tensors("x", "z"), tensors("y"), "expects 2 inputs"),
        ("N,2", tensors("z"), tensors("y"), "unexpected input 'z'"),
        ("N,2", tensors("x", data_type="TYPE_FP16"), tensors("y"), "provides TYPE_FP32"),
        ("N", tensors("x", dims=[1], reshape={"shape": []}), tensors("y", dims=[1]), "tensor 'y'"),
    ],
)
def test_onnx_configs(tmp_path, shape, inputs, outputs, complaint):
    text = f'<ir_version: 9, opset_import: ["" : 18]> g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg (x) }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    if complaint:
        with pytest.raises(Refusal, match=complaint):
            load(onnx_backend, tmp_path, inputs, outputs)
    else:
        assert load(onnx_backend, tmp_path, inputs, outputs).run({"x": rows(3)})["y"][0, 0] == -3


ZEROS = {"dims": [2], "zero_data": True}
STATE = {"input_name": "h", "output_name": "next_h", "data_type": "TYPE_FP32", "dims": [2], "initial_state": [ZEROS]}


@pytest.mark.parametrize(
    ("state", "fields", "complaint"),
    [
        ({"initial_state": []}, {}, "uninitialised memory"),
        ({"dims": [-1]}, {}, "merge different lengths"),
        ({}, {"model_warmup": [{}]}, "cannot be warmed up"),
        ({}, {"output": tensors("y", "next_h")}, "both a state and an output"),
        ({}, {}, "naming convention"),
    ],
)
def test_state_refusals(tmp_path, state, fields, complaint):
    scripted(tmp_path, "a): return a", tensors("a"))
    config = {"input": tensors("a"), "output": tensors("y"), "max_batch_size": 4} | fields
    config = json.dumps(config | {"sequence_batching": {"state": [STATE | state]}})
    arguments = {"model_config": config, "model_repository": str(tmp_path), "model_version": "."}
    with pytest.raises(Refusal, match=complaint):
        torchscript_backend.TritonPythonModel().initialize(arguments)
