"""Models that are right on noise, and whose plain export is wrong on what real traffic holds."""

import re

import numpy as np
import pytest
import torch

from helpers import load
from inline_models import IDS, SIGNAL, build
from triton_builder import CheckError
from triton_builder.core.cases import SPECIAL
from triton_builder.system.cache.store import CASES
from triton_builder.system.case_files import read_cases


def test_the_evidence_names_each_kind_and_the_server_gets_none(tmp_path):
    entry, _ = build(tmp_path, IDS, "return self.embed(ids) * (ids != 321)[..., None]")
    kinds = {check.why.removeprefix(SPECIAL) for check in entry.record.checks if check.why.startswith(SPECIAL)}
    patterns = ["zeros", "the high end of the range", "padding at the end", "padding at the start", "one value"]
    patterns += ["repeated values", "the value 321"]
    assert kinds == {f"{pattern} in 'ids'" for pattern in patterns} | {"special and ordinary rows in one batch"}
    assert entry.record.unbatchable is None
    recorded = [case.inputs["ids"] for case in read_cases(entry.folder / CASES)]
    assert recorded
    assert not any(np.isin(ids, [0, 321, 199999]).any() for ids in recorded)


def test_a_write_through_a_view_at_one_token_is_repaired(tmp_path):
    lines = "y = self.embed(ids)", "y.view(-1, 4).masked_fill_((ids == 4242).view(-1, 1), 1.0)", "return y"
    entry, net = build(tmp_path, IDS, *lines, format="onnx")
    ids = torch.tensor([[1, 4242, 3, 4]])
    torch.testing.assert_close(load(entry)(ids)[0], net(ids))


def test_a_branch_on_an_empty_selection_is_kept(tmp_path):
    lines = "loud = x[x.abs().sum(-1) > 0]", "if loud.shape[0] == 0:", "    return x + 1", "return x * loud.mean()"
    entry, _ = build(tmp_path, SIGNAL, *lines)
    assert torch.equal(load(entry)(torch.zeros(1, 4, 4))[0], torch.ones(1, 4, 4))


def test_a_branch_on_a_table_of_tokens_is_refused_with_its_line(tmp_path):
    lines = "y = self.embed(ids)", "if torch.isin(ids, self.stop_words).any():", "    return -y", "return y"
    with pytest.raises(CheckError, match=r"(?s)with the value 70001 in 'ids'.*ordinary values.*model.py:12"):
        build(tmp_path, IDS, *lines, scriptable=False)


def test_a_range_rules_a_value_out(tmp_path):
    lines = "y = self.embed(ids)", "if torch.isin(ids, self.stop_words).any():", "    return -y", "return y"
    entry, _ = build(tmp_path, {"ids": IDS["ids"] | {"range": [0, 70000]}}, *lines, scriptable=False)
    assert entry.record.route == "trace"


def test_rows_that_meet_only_under_padding_are_not_batched(tmp_path):
    entry, _ = build(tmp_path, IDS, "return self.embed(ids) / (ids > 0).sum(1).max().clamp(min=1)")
    assert "a row's answer depends on the other rows" in entry.record.unbatchable


def test_a_condition_on_two_dims_is_solved(tmp_path):
    side = {"min": 8, "opt": 40, "max": 100}
    inputs, dims = {"x": {"dtype": "float32", "shape": ["h", "w"]}}, {"h": side, "w": side | {"opt": 50}}
    lines = "if x.shape[0] * x.shape[1] == 1369:", "    return x * 2", "return x + 1"
    entry, _ = build(tmp_path, inputs, *lines, dims=dims)
    assert torch.equal(load(entry)(torch.zeros(37, 37))[0], torch.zeros(37, 37))


def test_where_pytorch_has_no_finite_answer_nothing_is_asked(tmp_path):
    entry, _ = build(tmp_path, SIGNAL, "return x / x.norm(dim=-1, keepdim=True)", format="onnx")
    kinds = {check.why for check in entry.record.checks}
    assert f"{SPECIAL}small values in 'x'" in kinds
    assert f"{SPECIAL}zeros in 'x'" not in kinds


@pytest.mark.parametrize(
    "line",
    [
        "return x.sum(-1).topk(3).indices",
        "return torch.nn.functional.layer_norm(x.cumsum(1) / 3, [4], eps=1e-20)",
    ],
)
def test_an_answer_that_rounding_decides_is_no_failure(tmp_path, line):
    entry, _ = build(tmp_path, SIGNAL, line, format="onnx")
    assert (entry.record.route, entry.record.unbatchable) == ("trace", None)


@pytest.mark.parametrize(
    ("dtype", "line"),
    [
        ("uint8", "return x.transpose(1, 2).flip(1).float() / 255"),
        ("float32", "return (x.mean(1) @ self.embed.weight[:5000].T).sort(descending=True).values[..., :3]"),
    ],
)
def test_what_tensorrt_lacks_is_rewritten(tmp_path, dtype, line):
    entry, _ = build(tmp_path, {"x": SIGNAL["x"] | {"dtype": dtype, "range": [0, 255]}}, line, format="tensorrt")
    assert (entry.record.route, len(entry.record.plans)) == ("trace", 1)


def test_an_operator_that_no_exporter_has_is_refused_with_its_line(tmp_path):
    with pytest.raises(CheckError, match=r"linalg_eigvalsh is called at model.py:12"):
        build(tmp_path, SIGNAL, "y = x.transpose(1, 2) @ x", "return torch.linalg.eigvalsh(y)", format="onnx")


def test_a_low_precision_gets_no_excuse_until_the_user_accepts_its_error(tmp_path):
    line = "return (self.fc(x) * 8).sin()"
    with pytest.raises(CheckError, match=r"accept_special_error: [\d.]+") as refusal:
        build(tmp_path, SIGNAL, line, precision="fp16")
    bound = float(re.search(r"accept_special_error: (\d+(\.\d+)?)", str(refusal.value))[1])
    record = build(tmp_path, SIGNAL, line, precision="fp16", accept_special_error=bound)[0].record
    assert record.accepted.why.startswith(SPECIAL)
    assert record.tolerance < record.accepted.error <= record.accepted.bound == bound


def test_a_model_that_handles_nan_is_given_one(tmp_path):
    entry, _ = build(tmp_path, SIGNAL, "return x.nan_to_num(3.0)")
    assert any("NaN" in check.why for check in entry.record.checks)


def test_an_output_that_never_varies_needs_examples(tmp_path):
    with pytest.raises(CheckError) as refusal:
        build(tmp_path, SIGNAL, "return (x.sin() > 2).float()")
    assert refusal.value.code == "variety"


def test_inputs_are_found_on_which_an_output_varies(tmp_path):
    entry, _ = build(tmp_path, SIGNAL, "return (x[..., 0].amin(1) - x[..., 1].amax(1)).relu().floor()")
    assert any("varies" in check.why for check in entry.record.checks)
