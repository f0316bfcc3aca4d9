"""The checks hold large cases in files, and refuse sizes that cannot fit before they run them."""

import numpy as np
import pytest

from inline_models import SIGNAL, build
from triton_builder import MachineError
from triton_builder.system import large_arrays
from triton_builder.verification.behaviour import memory
from triton_builder.verification.judging import Standard, compare

BATCH = {"min": 1, "opt": 2, "max": 4}


def test_sizes_that_cannot_fit_are_refused_with_the_dim_to_lower(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 1.3 * 4 * 4 * (10_000**2 + 8 * 10_000) + 1000)
    dims = {"batch": BATCH, "seq": {"min": 4, "opt": 8, "max": 1_000_000}}
    with pytest.raises(
        MachineError, match=r"(?s)at batch=4, seq=1000000 needs at least 2\d{4}\.\d GB.*seq.max to 100\d\d or less"
    ):
        build(tmp_path, SIGNAL, "return (x @ x.transpose(1, 2)).mean(-1)", dims=dims)


def test_a_window_nearly_as_long_as_the_smallest_input_causes_no_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 20e6)
    dims = {"batch": BATCH, "seq": {"min": 400, "opt": 800, "max": 40_000}}
    lines = "y = x.unfold(1, 400, 160).mean(-1)", "return (y @ y.transpose(1, 2)).mean(-1)"
    assert build(tmp_path, SIGNAL, *lines, dims=dims)[0].record.level == "checked"


@pytest.mark.parametrize("form", ["torchscript", "onnx"])
def test_cases_in_files_give_the_same_checks(tmp_path, monkeypatch, form):
    lines, errors = ["return self.fc(x).masked_fill(x > 1, -1e9)"], []
    for limit in (large_arrays.LARGE_BYTES, 64):
        monkeypatch.setattr(large_arrays, "LARGE_BYTES", limit)
        record = build(tmp_path, SIGNAL, *lines, format=form, precision="fp32")[0].record
        errors.append([(check.why, check.sizes, check.errors) for check in record.checks])
    assert errors[0] == errors[1]


def test_an_error_is_the_same_in_pieces(monkeypatch):
    generator = np.random.default_rng(0)
    want = generator.standard_normal([7, 11]).astype(np.float32)
    want[2], want[5, :3] = -1e9, -np.inf
    have = want + generator.normal(0, 1e-2, want.shape).astype(np.float32)
    whole = compare({"y": have}, {"y": want}, Standard(1))["y"]
    monkeypatch.setattr(large_arrays, "PIECE", 10)
    assert compare({"y": have}, {"y": want}, Standard(1))["y"] == pytest.approx(whole)
    assert 1e-3 < whole < 1e-1
