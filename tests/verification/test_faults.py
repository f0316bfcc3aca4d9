"""Models that export without complaint, and wrongly."""

import inspect

import pytest

import zoo
from helpers import X, export, write_spec
from triton_builder import CheckError, InputError


def line_of(code):
    (number,) = [n for n, line in enumerate(inspect.getsource(zoo).splitlines(), 1) if code in line]
    return f"model.py:{number}"


def refusal(spec):
    with pytest.raises(CheckError) as caught:
        export(spec)
    return str(caught.value)


@pytest.mark.parametrize("form", ["torchscript", "onnx"])
def test_a_branch_on_a_size_names_the_dim_the_smallest_size_and_the_line(tmp_path, form):
    said = refusal(write_spec(tmp_path, "LongBranch", {"m": {"format": form}}))
    assert "at batch=2, seq=42: output 'output' is off by 0.5" in said
    assert "dim at fault: 'seq'; smallest failing size: 42" in said
    assert f"tracing froze a size at {line_of('x.shape[1] > 40')}" in said
    assert "also tried script" in said


def test_a_comparison_with_an_inner_size_is_found_among_thousands(tmp_path):
    said = refusal(write_spec(tmp_path, "InnerBranch", {"m": {"dims": {"seq": {"max": 9000, "step": 1}}}}))
    assert "smallest failing size: 2467" in said
    assert "first sub-module that diverges: 'stage'" in said
    assert line_of("== 1234") in said


def test_a_baked_value_is_caught_even_with_one_shape(tmp_path):
    said = refusal(write_spec(tmp_path, "BakedValue", {"m": {"inputs": {"x": X | {"shape": [2, 8]}}}}))
    assert f"tracing froze a value of the data at {line_of('float(x.abs().max())')}" in said


@pytest.mark.parametrize("factory", ["DropsOut", "Counting"])
def test_a_model_that_does_not_repeat_itself(tmp_path, factory):
    assert "does not repeat itself" in refusal(write_spec(tmp_path, factory))


def test_weights_that_are_not_finite(tmp_path):
    with pytest.raises(InputError, match=r"'fc\.bias' is not finite"):
        export(write_spec(tmp_path, "Diverged"))


@pytest.mark.parametrize("form", ["torchscript", "onnx"])
@pytest.mark.parametrize(("factory", "cause"), [("LargeInside", "overflows"), ("SmallInside", "underflows")])
def test_the_sub_module_that_fp16_breaks_is_named_and_can_be_kept_in_fp32(tmp_path, form, factory, cause):
    model = {"format": form, "precision": "fp16", "opset": 17}
    said = refusal(write_spec(tmp_path, factory, {"m": model}))
    assert f"fp16 {cause}" in said
    assert "first sub-module that diverges: 'norm'" in said
    assert export(write_spec(tmp_path, factory, {"m": model | {"keep_fp32": ["no*"]}})).record.precision == "fp16"


@pytest.mark.parametrize("form", ["torchscript", "onnx"])
def test_fp16_overflow_is_seen_on_a_cpu(tmp_path, form):
    with pytest.raises(CheckError, match=f"fp16 overflows at {line_of('(hidden * hidden)')}"):
        export(write_spec(tmp_path, "Overflows", {"m": {"format": form, "precision": "fp16"}}))


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        ("MixesRows", "depends on the other rows"),
        ("Loud", "depends on the other rows"),
        ("TimeFirst", "only its first axis"),
    ],
)
def test_batching_is_refused_where_it_would_mix_requests(tmp_path, factory, reason):
    assert reason in export(write_spec(tmp_path, factory)).record.unbatchable


@pytest.mark.parametrize(
    "factor",
    ["2 if len(x[0]) == 3333 else 1", "2 if int(x.shape[1]) in RARE else 1", "{3333: 2}.get(x.shape[1], 1)"],
)
def test_one_size_among_thousands_that_only_python_looks_at(tmp_path, factor):
    spec = write_spec(tmp_path, "Plain", {"m": {"dims": {"seq": {"max": 9000, "step": 1}}}})
    with (tmp_path / "model.py").open("a") as code:
        code.write(f"RARE = {{3333, 7777}}\nPlain.forward = lambda self, x: self.fc(x) * ({factor})\n")
    assert "smallest failing size: 3333" in refusal(spec)


def test_a_frozen_size_that_is_only_stored_is_recorded_as_harmless(tmp_path):
    record = export(write_spec(tmp_path, "Logs")).record
    assert [(one.line, one.kind) for one in record.frozen] == [(line_of("self.last_length"), "size")]
    assert (record.route, record.notes) == ("trace", [])
