import numpy as np
import onnx
import onnx.parser
import onnx.reference
import onnxruntime
import pytest

from helpers import MASKED_INPUTS, X, export, write_spec
from triton_builder import MachineError
from triton_builder.formats.onnx.half_precision import round_after_every_node


def exported(tmp_path, factory="Plain", top=None, **model):
    entry = export(write_spec(tmp_path, factory, {"m": {"format": "onnx"} | model}, **top or {}))
    return entry.folder / "artifact/model.onnx", entry.record


@pytest.mark.parametrize(("opset", "route"), [(14, "trace"), (21, "dynamo")])
def test_the_opset_is_the_one_asked_for_at_an_ir_that_the_release_loads(tmp_path, opset, route):
    path, record = exported(tmp_path, "Masked", {"triton": "24.10"}, opset=opset, inputs=MASKED_INPUTS)
    model = onnx.load(path)
    assert [entry.version for entry in model.opset_import if not entry.domain] == [opset]
    assert model.ir_version <= 10
    assert record.route == route
    shapes = [output.shape for output in onnxruntime.InferenceSession(path).get_outputs()]
    assert shapes == [["batch", "seq", 8], ["batch"], ["batch"]]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_external_data_makes_the_folder_that_triton_wants(tmp_path, precision):
    inputs = {"x": X | {"shape": ["batch", 512]}}
    path, _ = exported(tmp_path, "Codec", module="ballast", inputs=inputs, external_data=True, precision=precision)
    sizes = {file.name: file.stat().st_size for file in path.iterdir()}
    assert sizes.keys() == {"model.onnx", "model.onnx.data"}
    assert sizes["model.onnx"] < 10_000 < 512 * 512 * 2 <= sizes["model.onnx.data"]


def test_scalars_and_unused_inputs_stay_in_the_signature(tmp_path):
    path, record = exported(tmp_path, "Awkward", inputs={"x": X, "scale": X | {"shape": []}, "unused": X})
    session = onnxruntime.InferenceSession(path)
    assert [value.name for value in session.get_inputs()] == ["x", "scale", "unused"]
    assert session.get_inputs()[1].shape == session.get_outputs()[1].shape == [1]
    assert "'scale'" in record.unbatchable


def test_an_axis_that_depends_on_the_data_is_dynamic(tmp_path):
    _, record = exported(tmp_path, "Selects")
    assert record.contract.outputs[0].shape == ("output_axis0",)


@pytest.mark.parametrize("form", ["onnx", "tensorrt"])
def test_bf16_is_not_published_unchecked(tmp_path, form):
    with pytest.raises(MachineError, match="cannot run bf16"):
        exported(tmp_path, format=form, precision="bf16")


def test_rounding_matches_the_reference_evaluator_inside_subgraphs_too():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        graph (float[N] x, bool go) => (float[N] y) {
            h = Cast <to = 10> (x)
            z = If (go) <
                then_branch = yes () => (float16[N] a) { square = Mul (h, h)  a = Div (square, h) },
                else_branch = no () => (float16[N] b) { b = Neg (h) }
            >
            third = Div (z, h)
            y = Cast <to = 1> (third)
        }""")
    feed = {"x": np.float32([1e-4, 0.3, 7.77, 300]), "go": np.array(True)}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (got,) = onnxruntime.InferenceSession(round_after_every_node(model).SerializeToString(), options).run(None, feed)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(got, onnx.reference.ReferenceEvaluator(model).run(None, feed)[0])
    assert (got[0], got[-1]) == (0, np.inf)


def test_a_model_that_makes_fp32_tensors_still_computes_in_fp16(tmp_path):
    path, _ = exported(tmp_path, "Pixels", precision="fp16", inputs={"x": X | {"dtype": "uint8", "range": [0, 255]}})
    assert {weight.data_type for weight in onnx.load(path).graph.initializer} == {onnx.TensorProto.FLOAT16}
