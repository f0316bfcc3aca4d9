"""Requests outside the contract, sent to the artifact itself, as a native back end would."""

import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch

import triton_builder
from helpers import load
from inline_models import build
from triton_builder.core.releases import DEFAULT_RELEASE, find_release
from triton_builder.formats.aoti.export import load_package
from triton_builder.formats.bounds import refusal_in
from triton_builder.pipeline.gpu_runtime import gpu_runtime_version
from triton_builder.system.pip import install_apart

DIMS = {"batch": {"max": 4}, "seq": {"min": 4, "opt": 8, "max": 12, "step": 2}}
IDS = {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 3]}
INPUTS = {"ids": IDS, "picks": IDS, "slots": IDS}
LINES = (
    "y = self.embed(ids) + self.fc.weight[slots]",
    "return y.gather(2, picks[..., None]) + torch.nn.functional.one_hot(picks // 2, 2)",
)


def request(seq=6, **changes):
    tensors = {name: torch.arange(2 * seq).reshape(2, seq) % 4 for name in INPUTS}
    for name, value in changes.items():
        tensors[name][1, 2] = value
    return list(tensors.values())


def loaded(entry):
    package = entry.folder / "artifact" / "model.pt2"
    if not package.exists():
        return load(entry)
    loader = load_package(package)
    return lambda *tensors: loader.run(list(tensors))


def built(folder, form, without=()):
    """`without` names the ways of exporting that are made to fail."""

    def fail(*_):
        raise triton_builder.CheckError("not this route")

    with pytest.MonkeyPatch.context() as patch:
        for name in without:
            patch.setattr(f"triton_builder.formats.{form}.export.{name}", fail)
        entry, net = build(folder, INPUTS, *LINES, dims=DIMS, format=form)
    return loaded(entry), net, entry.record.route


ROUTES = {
    "onnx trace": (),
    "onnx dynamo": ("_export_by_tracing", "_export_scripted"),
    "torchscript trace": (),
    "torchscript script": ("_trace",),
    "aoti export": (),
}


@pytest.fixture(scope="module", params=ROUTES)
def model(request, tmp_path_factory):
    form, route = request.param.split()
    artifact, net, taken = built(tmp_path_factory.mktemp(form), form, ROUTES[request.param])
    assert taken == route
    return artifact, net


def refusal_of(model, tensors):
    with pytest.raises(Exception, match="input") as raised:
        model[0](*tensors)
    return refusal_in(str(raised.value))


@pytest.mark.parametrize("seq", [0, 2, 7, 14])
def test_a_size_outside_the_dims_is_refused_by_name(model, seq):
    refusal = refusal_of(model, request(seq))
    assert refusal == "the size of 'seq' (axis 1 of input 'ids') must be from 4 to 12, in steps of 2"


def test_inputs_must_agree_on_a_dim(model):
    refusal = refusal_of(model, [*request(6)[:2], request(8)[2]])
    assert refusal == "the size of 'seq' (axis 1 of input 'slots') must equal axis 1 of 'ids'"


@pytest.mark.parametrize(
    ("name", "value"),
    [("ids", -1), ("ids", 200000), ("ids", 2**62), ("picks", 4), ("picks", -1), ("slots", 4), ("slots", -5)],
)
def test_an_index_outside_its_table_is_refused_by_name(model, name, value):
    assert refusal_of(model, request(**{name: value})).startswith(f"input '{name}' gives an index outside")


def test_what_pytorch_takes_is_answered_whatever_the_range(model):
    artifact, net = model
    tensors = request(ids=199999, slots=-4)
    torch.testing.assert_close(artifact(*tensors)[0], net(*tensors))


def test_a_batch_of_one_size_is_enforced_too(tmp_path):
    inputs = {"x": {"dtype": "float32", "shape": ["batch", 4]}}
    entry, _ = build(tmp_path, inputs, "return self.fc(x)", dims={"batch": {"max": 1}}, format="onnx")
    with pytest.raises(Exception, match=r"'batch' .* must be from 1 to 1"):
        load(entry)(torch.ones(2, 4))


@pytest.mark.slow
def test_the_servers_older_onnx_runtime_loads_the_checks(tmp_path):
    version = gpu_runtime_version(find_release(DEFAULT_RELEASE))
    runtime = install_apart(f"onnxruntime=={version}.*", tmp_path / "runtime")
    shapes = {"x": ["batch", "seq", 4], "scale": [], "pairs": [2, 2]}
    inputs = {name: {"dtype": "float32", "shape": shape} for name, shape in shapes.items()}
    entry, _ = build(tmp_path, inputs, "return x * scale + pairs.reshape(4)", dims=DIMS, format="onnx")
    graph = entry.folder / "artifact/model.onnx"
    script = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1]); print(onnxruntime.__version__)"
    said = subprocess.check_output([sys.executable, "-c", script, graph], env={"PYTHONPATH": runtime}, text=True)
    assert said.startswith(version)


def test_onnx_runtime_still_fuses_what_follows_a_checked_index(tmp_path):
    line = "return torch.nn.functional.gelu(self.fc(self.embed(ids)))"
    entry, _ = build(tmp_path, {"ids": IDS}, line, dims=DIMS, format="onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(entry.folder / "artifact/model.onnx", options)
    assert "BiasGelu" in {node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """The stand-in, which is the plan's graph behind checks of the sizes."""
    entry, net = build(tmp_path_factory.mktemp("plan"), INPUTS, *LINES, dims=DIMS, format="tensorrt")
    return load(entry), net


@pytest.mark.parametrize(("name", "value"), [("ids", -1), ("ids", 200000), ("slots", 4)])
def test_a_plan_gives_nan_for_the_row_with_a_bad_index(plan, name, value):
    artifact, net = plan
    (answer,) = artifact(*request(**{name: value}))
    assert answer[1].isnan().all()
    torch.testing.assert_close(answer[0], net(*request())[0])


def test_a_plan_gives_nan_for_all_if_the_row_is_unknown(plan):
    assert plan[0](*request(picks=4))[0].isnan().all()


def test_a_stand_in_refuses_the_sizes_that_its_plan_would(plan):
    with pytest.raises(Exception, match="'seq'"):
        plan[0](*request(14))


def test_a_plan_gives_nan_between_the_steps_of_a_dim(tmp_path, monkeypatch):
    monkeypatch.setattr("triton_builder.formats.tensorrt.plan.enforce_sizes", lambda *_: None)
    entry, _ = build(tmp_path, {"ids": IDS}, "return ids.float(), ids + 1", dims=DIMS, format="tensorrt")
    floats, integers = load(entry)(request(7)[0])
    assert floats.isnan().all()
    assert (integers == torch.iinfo(torch.int64).min).all()


@pytest.mark.parametrize("form", ["torchscript", "aoti"])
def test_a_mask_takes_up_as_many_axes_as_it_has(tmp_path, form):
    lines = (
        "table = self.fc.weight.reshape(2, 1, 8)",
        "return ids * table[table[..., 0] == table[0, 0, 0], ids[:1, 0]].sum()",
    )
    entry, net = build(tmp_path, {"ids": IDS}, *lines, dims=DIMS, format=form)
    ids = torch.full([1, 4], 7)
    torch.testing.assert_close(loaded(entry)(ids)[0], net(ids))
