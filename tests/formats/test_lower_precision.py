"""`keep_fp32: auto`, calibrated int8 and fp8, and tolerances in other terms."""

import logging

import numpy as np
import onnx
import pytest
import torch

import triton_builder
from helpers import config_of, export, levels, load, save_weights, write_spec
from tiny_transformers import save_sentence_encoder
from triton_builder import CheckError, InputError
from triton_builder.formats import load_project
from triton_builder.serving.repository.manifest_file import read_manifest

FLAT = {"x": {"dtype": "float32", "shape": ["batch", 8], "range": [-2, 2]}}
IMAGE = {"x": {"dtype": "float32", "shape": ["batch", 3, 8, 8]}}
METRICS = "def largest(reference, artifact):\n    return abs(reference - artifact).max()\n"

# fp16 has no odd numbers above 2048.
COUNTING = """
class Clock(torch.nn.Module):
    def forward(self, x):
        return torch.arange(x.shape[1]).to(x.dtype).sin()[:, None]

class Plain(Plain):
    def __init__(self):
        super().__init__()
        self.clock = Clock()

    def forward(self, x):
        return super().forward(x + self.clock(x))
"""


def spec_of(folder, factory, inputs=FLAT, **keys):
    return write_spec(folder, factory, {"m": {"format": "onnx", "inputs": inputs} | keys})


def calibrated(folder, factory="Perceptron", inputs=FLAT, rows=90, scale=1, **keys):
    x = np.random.default_rng(0).uniform(-scale, scale, [rows, *inputs["x"]["shape"][1:]])
    np.savez(folder / "data.npz", x=x)
    return spec_of(folder, factory, inputs, **{"precision": "int8", "calibration": "data.npz"} | keys)


def graph_of(entry):
    return onnx.load(entry.folder / "artifact/model.onnx").graph


@pytest.mark.parametrize(
    ("form", "precision"), [("onnx", "fp16"), ("tensorrt", "fp16"), ("torchscript", "bf16"), ("onnx", "int8")]
)
def test_auto_finds_the_layers_that_cancel_each_other(tmp_path, form, precision):
    keys = {"format": form, "precision": precision}
    with pytest.raises(CheckError, match="keep_fp32: auto"):
        export(spec_of(tmp_path, "Cancelling", **keys))
    entry, x = export(spec_of(tmp_path, "Cancelling", **keys, keep_fp32="auto")), torch.rand(3, 8)
    found = entry.record.lowering
    assert "down" in found.keep_fp32
    assert not found.keeps("wide.1")
    assert 0 < found.fp32_share < 0.2
    assert next(iter(found.layer_errors)) in ("up", "down")
    assert torch.allclose(load(entry)(x)[0], save_weights(tmp_path, "Cancelling")(x), atol=0.05)
    assert export(spec_of(tmp_path, "Cancelling", **keys, keep_fp32=found.keep_fp32)).record.lowering == found


def test_auto_leaves_an_overflowing_stream_in_fp32(tmp_path):
    found = export(spec_of(tmp_path, "LargeStream", precision="fp16", keep_fp32="auto")).record.lowering
    assert (found.keep_fp32, found.fp32_share) == (["grow", "norm"], 0.5)


def test_auto_finds_a_sub_module_without_weights(tmp_path):
    spec = write_spec(
        tmp_path, models={"m": {"precision": "fp16", "keep_fp32": "auto", "dims": {"seq": {"max": 3000}}}}
    )
    (tmp_path / "model.py").write_text((tmp_path / "model.py").read_text() + COUNTING)
    assert export(spec).record.lowering.keep_fp32 == ["clock"]


def test_auto_keeps_nothing_if_nothing_is_needed(tmp_path):
    found = export(spec_of(tmp_path, "Perceptron", precision="fp16", keep_fp32="auto")).record.lowering
    assert (found.keep_fp32, found.fp32_share) == ([], 0)


def test_auto_does_not_call_a_model_in_fp32_lowered(tmp_path):
    with pytest.raises(CheckError, match="No small set of sub-modules in fp32 mends it"):
        export(spec_of(tmp_path, "Perceptron", precision="fp16", keep_fp32="auto", tolerance=1e-6))


def test_new_weights_start_from_what_was_learnt_and_are_checked_again(tmp_path, caplog):
    spec = spec_of(tmp_path, "Cancelling", precision="fp16", keep_fp32="auto")
    first = triton_builder.build(spec, server="none", cache=False).models[0]
    save_weights(tmp_path, "Cancelling", seed=8)
    with caplog.at_level(logging.INFO, "triton_builder"):
        caplog.clear()
        second = triton_builder.build(spec, server="none").models[0]
    assert (second.lowering.keep_fp32, second.steps[:2]) == (first.lowering.keep_fp32, ["export", "check"])
    assert (caplog.text.count("exporting"), caplog.text.count("ranking")) == (1, 0)


@pytest.mark.parametrize(
    ("precision", "kind"), [("int8", onnx.TensorProto.INT8), ("fp8", onnx.TensorProto.FLOAT8E4M3FN)]
)
def test_a_plans_graph_follows_tensorrts_rules(tmp_path, precision, kind):
    entry = export(calibrated(tmp_path, "SmallConvNet", IMAGE, format="tensorrt", precision=precision))
    graph = graph_of(entry)
    constants, makers = {one.name: one for one in graph.initializer}, {node.output[0]: node for node in graph.node}
    lowered = [node for node in graph.node if node.op_type in ("Gemm", *(["Conv"] if precision == "int8" else []))]
    assert len(lowered) == (3 if precision == "int8" else 1)
    for node in lowered:
        activation, weight = (makers[name] for name in node.input[:2])
        for one, scales in ((activation, []), (weight, constants[makers[weight.input[0]].input[0]].dims[:1])):
            assert (one.op_type, makers[one.input[0]].op_type) == ("DequantizeLinear", "QuantizeLinear")
            assert (constants[one.input[1]].dims, constants[one.input[2]].data_type) == (scales, kind)
            assert not any(constants[one.input[2]].raw_data)
        assert constants[node.input[2]].data_type == onnx.TensorProto.FLOAT16
    assert (entry.record.plans[0].remainder, entry.record.plans[0].fused_attention) == ("fp16", None)
    assert (entry.record.plans[0].library, entry.record.plans[0].level) == ("tensorrt_rtx", "compiled")


def test_a_remainder_that_would_overflow_stays_in_fp32(tmp_path):
    (plan,) = export(calibrated(tmp_path, "LargeStream", format="tensorrt")).record.plans
    assert plan.remainder == "fp32"


def test_a_kept_convolution_is_found_behind_its_folded_batch_norm(tmp_path):
    graph = graph_of(export(calibrated(tmp_path, "SmallConvNet", IMAGE, keep_fp32=["body.0"])))
    constants = {one.name for one in graph.initializer}
    assert [node.input[1] in constants for node in graph.node if node.op_type == "Conv"] == [True, False]


def test_it_is_checked_on_the_rows_that_it_was_not_calibrated_on(tmp_path):
    record = export(calibrated(tmp_path, scale=0.1)).record
    held = [check.why for check in record.checks if "row" in check.why and "held out" in check.why]
    assert held == [f"sample: row {row}, held out" for row in range(2, 91, 3)]
    assert "Calibrated on 60 samples of data.npz, and checked on 30 others." in record.notes
    assert {one.excuse for one in record.left_out} == {"unlike the calibration"}
    stretched = [check.sizes["batch"] for check in record.checks if "cut or repeated" in check.why]
    assert stretched == [1, 2, 4]
    x = dict(np.load(tmp_path / "data.npz"))["x"]
    x[1] = 2
    np.savez(tmp_path / "data.npz", x=x)
    with pytest.raises(CheckError, match="row 2, held out"):
        export(tmp_path / "builder.yaml")


def test_a_wrong_route_is_passed_over_although_the_real_data_passes(tmp_path):
    spec = calibrated(tmp_path)
    with (tmp_path / "model.py").open("a") as code:
        code.write("\nusual = Perceptron.forward\n")
        code.write(
            "Perceptron.forward = lambda self, x: usual(self, x) + (x.abs().sum() == 0) * torch.jit.is_tracing()\n"
        )
    assert export(spec).record.route != "trace"


def test_a_plan_in_8_bits_needs_calibration_data(tmp_path):
    with pytest.raises(InputError, match=r"models\.m\.calibration: a plan in int8 finds its scales on data"):
        load_project(spec_of(tmp_path, "Perceptron", format="tensorrt", precision="int8"))


def test_a_recorded_request_that_the_calibration_clips_is_refused_with_too_little_data_as_a_cause(tmp_path):
    (tmp_path / "requests").mkdir()
    np.savez(tmp_path / "requests/loud.npz", x=np.full([1, 8], 50.0))
    with pytest.raises(CheckError, match=r"(?s)the recorded request requests/loud\.npz.*calibrated on only 20 samples"):
        export(calibrated(tmp_path, rows=30, examples="requests"))


def test_too_few_samples_to_check_on_are_refused(tmp_path):
    with pytest.raises(InputError, match="samples: 27, which leaves 9 to check"):
        export(calibrated(tmp_path, rows=27))


def test_an_outlier_channel_is_smoothed(tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, [90, 8]) * [300, *[1] * 7]
    spec = calibrated(tmp_path, "Outlier", format="tensorrt", tolerance=0.04)
    np.savez(tmp_path / "data.npz", x=x)
    assert any(one.name.endswith("/smoothing") for one in graph_of(export(spec)).initializer)


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        (None, "data.npz does not exist"),
        ({"x": np.zeros([0, 8])}, "data.npz: it holds no samples"),
        ({"x": np.zeros([4, 7])}, r"data.npz: row 1: 'x' has the shape \[1, 7\]"),
        ({"x": np.float32([[0] * 8, [np.inf] * 8])}, "data.npz: row 2: 'x' holds NaN or infinite"),
        ({"y": np.zeros([4, 8])}, "data.npz: 'y' is not an input"),
    ],
)
def test_bad_calibration_data_is_named(tmp_path, arrays, said):
    spec = calibrated(tmp_path)
    np.savez(tmp_path / "data.npz", **arrays) if arrays else (tmp_path / "data.npz").unlink()
    with pytest.raises(InputError, match=said):
        export(spec)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["models.m.precision=fp8", "gpus=[L4, A100]"], r"A100 \(compute capability 8.0\) has no fp8"),
        (["models.m.precision=fp8", "models.m.opset=18"], "calibrated fp8 needs at least 19"),
        (["models.m.precision=fp8", "models.m.format=onnx"], "fp8 goes with format: tensorrt"),
        (["models.m.tolerance={y: {cosin: 0.9}}"], "did you mean 'cosine'"),
        (["models.m.tolerance={agreement: 0.9, cosine: 0.9}"], "'agreement' goes with top_k"),
    ],
)
def test_what_cannot_work_is_refused_with_the_spec(tmp_path, keys, said):
    with pytest.raises(InputError, match=said):
        load_project(spec_of(tmp_path, "Perceptron", format="tensorrt", calibration="data.npz"), keys)


@pytest.mark.parametrize(
    ("loose", "tight", "label"),
    [
        ({"cosine": 0.99}, {"cosine": 1 - 1e-9}, "cosine similarity"),
        ({"output": {"top_k": 2, "agreement": 0.9}}, {"output": {"top_k": 1, "error": 1e-5}}, "top-2 agreement"),
        (
            {"function": "metrics.py:largest", "at_most": 0.1},
            {"function": "metrics.py:largest", "at_most": 1e-6},
            "largest",
        ),
    ],
)
def test_a_tolerance_in_other_terms(tmp_path, loose, tight, label):
    (tmp_path / "metrics.py").write_text(METRICS)
    assert [one.label for one in export(calibrated(tmp_path, tolerance=loose)).record.measures] == [label]
    with pytest.raises(CheckError, match="the int8 export differs"):
        export(calibrated(tmp_path, tolerance=tight))


def test_too_few_rows_with_the_same_top_class_fail(tmp_path):
    with pytest.raises(CheckError, match=r"over 30 cases, top-1 agreement is 0\.\d+, and must be at least 0.97"):
        export(calibrated(tmp_path, "NearTies", tolerance={"top_k": 1}))


def test_a_tasks_texts_calibrate_its_model_and_it_is_served_and_reported(tmp_path):
    save_sentence_encoder(tmp_path / "net")
    words = np.random.default_rng(0).choice(["the", "keeper", "lit", "a", "lamp", "at", "dusk."], [60, 9])
    (tmp_path / "texts.txt").write_text("\n".join(map(" ".join, words)))
    spec = triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml").spec
    keys = [
        f"models.net.{key}" for key in ("format=tensorrt", "precision=int8", "calibration=texts.txt", "keep_fp32=auto")
    ]
    report = triton_builder.build(spec, keys, target="cpu", server="embedded")
    assert levels(report) == {"net": "served", "embed": "served"}
    (measure,) = read_manifest(report.repository / "net").measures
    assert (measure.kind, measure.limit, measure.value >= 0.99) == ("cosine", 0.99, True)
    (plan,) = read_manifest(report.repository / "net").plans
    assert (plan.remainder, plan.fused_attention) == ("fp16", False)  # its heads are too narrow for that kernel
    assert config_of(report.repository / "net").optimization.graph.level == 2
    page = triton_builder.report(report.repository, tmp_path / "report.html").read_text()
    assert all(said in page for said in ("cosine similarity", "Error by layer", "model.encoder.layer.0"))
