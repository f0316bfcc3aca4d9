"""Models that a plain trace gets wrong, or that Triton's back ends cannot take as they are."""

import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from helpers import ROW, X, export, load, save_weights, write_spec
from triton_builder import InputError

FORMATS = pytest.mark.parametrize("form", ["torchscript", "onnx"])
LENGTHS = {"x": X, "lengths": {"dtype": "int64", "shape": ["batch"]}}


def built(tmp_path, factory, **model):
    return export(write_spec(tmp_path, factory, {"m": model})), save_weights(tmp_path, factory)


@FORMATS
def test_a_branch_on_the_data_is_kept(tmp_path, form):
    (entry, module), x = built(tmp_path, "Rescales", format=form), torch.randn(1, 4, 8)
    for scale in (1, 255):
        torch.testing.assert_close(load(entry)(x * scale)[0], module(x * scale))
    assert entry.record.route == "script"
    assert "depends on the other rows" in entry.record.unbatchable, "one bright image rescales the whole batch"
    assert "other values" in {check.why for check in entry.record.checks}


def test_a_step_that_the_example_skipped_is_traced_at_another_size(tmp_path):
    entry, module = built(tmp_path, "Crops")
    assert entry.record.route.startswith("trace at ")
    for seq in (4, 20, 22, 64):
        x = torch.randn(3, seq, 8)
        torch.testing.assert_close(load(entry)(x)[0], module(x))


def test_the_other_onnx_exporter_takes_over(tmp_path):
    """The tracing one writes Cos of an integer, which is not valid ONNX."""
    (entry, module), x = built(tmp_path, "Positions", format="onnx"), torch.randn(3, 10, 8)
    assert entry.record.route == "dynamo"
    torch.testing.assert_close(load(entry)(x)[0], module(x))


def test_a_method_around_a_recurrent_layer_can_be_scripted(tmp_path):
    (entry, module), x = built(tmp_path, "Stateful", method="last"), torch.randn(3, 10, 8)
    assert entry.record.route == "script"
    torch.testing.assert_close(load(entry)(x)[0], module.last(x))


def test_a_small_model_is_checked_at_every_size(tmp_path):
    checks = built(tmp_path, "Plain")[0].record.checks
    assert {check.sizes["seq"] for check in checks} == set(range(4, 65, 2))
    assert {check.why.partition(":")[0] for check in checks} == {
        "corner",
        "end",
        "prime",
        "seeded",
        "sweep",
        "special values",
    }


def test_a_large_model_is_checked_at_few(tmp_path):
    inputs = {"x": X | {"shape": ["batch", "seq", 512]}}
    entry, _ = built(tmp_path, "Codec", module="ballast", inputs=inputs, dims={"seq": {"max": 2000}})
    assert 10 < len(entry.record.checks) < 60


@FORMATS
def test_a_recurrent_state_is_served_with_the_batch_first(tmp_path, form):
    inputs = {"x": X, "state": X | {"shape": [2, "batch", 6]}}
    entry, module = built(
        tmp_path, "Stateful", format=form, inputs=inputs, outputs=["y", "next"], batch_axis={"state": 1, "next": 1}
    )
    x, state = torch.randn(3, 6, 8), torch.randn(3, 2, 6)
    torch.testing.assert_close(load(entry)(x, state)[1], module(x, state.transpose(0, 1))[1].transpose(0, 1))
    assert entry.record.unbatchable is None
    assert entry.record.contract.inputs[1].shape == entry.record.contract.outputs[1].shape == ("batch", 2, 6)


@FORMATS
def test_dict_and_tuple_arguments(tmp_path, form):
    inputs = {"video": X | {"argument": "batch.video"}, "gain": ROW | {"argument": "pair.0"}}
    entry, module = built(
        tmp_path, "Structured", format=form, inputs=inputs, constants={"batch.mode": "eval", "pair.1": 3}
    )
    x, gain = torch.randn(3, 6, 8), torch.randn(3)
    torch.testing.assert_close(load(entry)(x, gain)[0], module({"video": x, "mode": "eval"}, (gain, 3)))


def test_bfloat16_crosses_the_boundary_as_float32(tmp_path):
    record = built(tmp_path, "Plain", precision="bf16", inputs={"x": X | {"dtype": "bfloat16"}})[0].record
    assert {tensor.dtype for tensor in record.contract.tensors} == {"float32"}
    assert "sent as float32: x" in record.notes[0]


def test_no_device_literal_remains_but_an_explicit_cpu_does(tmp_path):
    def code_of(entry):
        with zipfile.ZipFile(entry.folder / "artifact/model.pt") as file:
            return "".join(file.read(name).decode() for name in file.namelist() if name.endswith(".py"))

    assert '"cpu"' not in code_of(built(tmp_path, "Positions")[0])
    assert "torch.cpu(" in code_of(built(tmp_path, "Packed", inputs=LENGTHS, examples="model.py:full_lengths")[0])


def test_a_range_may_end_at_a_dim(tmp_path):
    inputs = LENGTHS | {"lengths": LENGTHS["lengths"] | {"range": [1, "seq"]}}
    entry, _ = built(tmp_path, "Lengths", inputs=inputs)
    assert safetensors.torch.load_file(entry.folder / "cases.safetensors")["2/inputs/lengths"].max() > 4


def save_examples(folder, *lengths):
    np.savez(folder / "a.npz", x=np.random.default_rng(0).normal(size=(1, lengths[0], 8)), lengths=[lengths[0]])
    second = {"x": torch.randn(2, lengths[1], 8), "lengths": torch.tensor([lengths[1]] * 2)}
    safetensors.torch.save_file(second, folder / "b.safetensors")
    return ["a.npz", "b.safetensors"]


def test_examples_from_files(tmp_path):
    record = built(tmp_path, "Packed", inputs=LENGTHS, examples=save_examples(tmp_path, 4, 64))[0].record
    assert {check.sizes["seq"] for check in record.checks} == {4, 64}
    assert {check.sizes["batch"] for check in record.checks} == {1, 2, 3, 4}
    assert record.contract.inputs[0].shape == ("batch", "seq", 8)


@pytest.mark.parametrize(("lengths", "complaint"), [((4, 32), "no file has seq=64"), ((5, 64), "a.npz: seq=5 is not")])
def test_files_must_reach_the_ends_of_the_dims(tmp_path, lengths, complaint):
    with pytest.raises(InputError, match=complaint):
        built(tmp_path, "Packed", inputs=LENGTHS, examples=save_examples(tmp_path, *lengths))


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ({"examples": "model.py:full_lengths"}, "'lengths' is not an input"),
        ({"examples": "model.py:full_length"}, "did you mean 'full_lengths'"),
        ({"examples": "absent.npz"}, "absent.npz: it cannot be read"),
        ({"batch_axis": {"outptu": 1}}, "did you mean 'output'"),
        ({"precision": "fp16", "keep_fp32": ["fcc"]}, "did you mean 'fc'"),
        ({"constants": {"y": 1}}, "no parameter 'y'"),
        ({"inputs": {"a": X | {"argument": "x.1"}}}, "item 0 of a tuple"),
    ],
)
def test_mistakes(tmp_path, model, complaint):
    with pytest.raises(InputError, match=complaint):
        built(tmp_path, "Plain", **model)
