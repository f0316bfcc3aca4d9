"""A Python value that a trace freezes is shown to be harmless, kept, guarded, accepted or refused."""

import pytest
import torch

from helpers import load
from inline_models import IDS, SIGNAL, build
from triton_builder import CheckError, InputError

# No sampled or special value takes this branch.
RARE = "y = self.embed(ids)", "if (ids[:, 0] * 3 + ids[:, 1] * 5 == 77).any():", "    return -y", "return y"
TAKES_IT, USUAL = torch.tensor([[9, 10, 1, 2]]), torch.tensor([[5, 6, 7, 8]])


def verdicts(entry):
    return {one.line: one.verdict for one in entry.record.frozen}


@pytest.mark.parametrize(
    "lines",
    [
        ["assert torch.isfinite(x).all(), 'not finite'"],
        ["if torch.isnan(x).any():", "    raise ValueError(f'NaN among {x.numel()} values')"],
        ["self.loudest = float(x.abs().max())"],
        ["if x.abs().max() > 1e9:", "    print('very loud')"],
    ],
)
def test_a_value_that_is_only_asserted_or_logged_has_no_effect(tmp_path, lines):
    entry, _ = build(tmp_path, SIGNAL, *lines, "return self.fc(x)", scriptable=False)
    assert verdicts(entry) == {"model.py:11": "no effect"}
    assert (entry.record.route, entry.record.unbatchable) == ("trace", None)


def test_an_equivalent_shortcut_builds(tmp_path):
    inputs = SIGNAL | {"mask": {"dtype": "bool", "shape": ["batch", "seq"], "mask": "attention"}}
    lines = "if mask.all():", "    return self.fc(x)", "return self.fc(x) * mask[..., None]"
    entry, _ = build(tmp_path, inputs, *lines, scriptable=False)
    assert verdicts(entry) == {"model.py:11": "other values checked"}


def test_a_scriptable_branch_is_kept(tmp_path):
    entry, net = build(tmp_path, IDS, *RARE)
    assert (entry.record.route, entry.record.frozen) == ("script", [])
    assert "the branch at model.py:12 is taken for a whole batch" in entry.record.unbatchable
    torch.testing.assert_close(load(entry)(TAKES_IT)[0], net(TAKES_IT))


@pytest.mark.parametrize("form", ["torchscript", "onnx"])
def test_a_guard_fails_the_request_that_takes_the_other_branch(tmp_path, form):
    entry, net = build(tmp_path, IDS, *RARE, scriptable=False, format=form)
    assert verdicts(entry) == {"model.py:12": "guarded"}
    assert "the branch at model.py:12" in entry.record.unbatchable
    torch.testing.assert_close(load(entry)(USUAL)[0], net(USUAL))
    with pytest.raises(Exception, match=r"this input takes another path at model\.py:12"):
        load(entry)(TAKES_IT)


def test_a_plan_cannot_guard_so_it_is_refused_with_the_line(tmp_path):
    with pytest.raises(CheckError, match=r"(?s)froze a value of the data at model.py:12.*accept_frozen: \[\"model"):
        build(tmp_path, IDS, *RARE, scriptable=False, format="tensorrt")


def test_an_accepted_line_is_not_guarded_and_is_recorded(tmp_path):
    entry, net = build(tmp_path, IDS, *RARE, scriptable=False, accept_frozen=["model.py:12"])
    assert (verdicts(entry), entry.record.unbatchable) == ({"model.py:12": "accepted"}, None)
    torch.testing.assert_close(load(entry)(TAKES_IT)[0], -net(TAKES_IT))


def test_an_accepted_line_that_freezes_nothing_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"model.py:13 turns no tensor into a Python value.*model.py:12"):
        build(tmp_path, IDS, *RARE, scriptable=False, accept_frozen=["model.py:13"])


def test_a_condition_inside_a_branch_on_another_dim_is_solved(tmp_path):
    side = {"min": 8, "opt": 40, "max": 900}
    inputs, dims = {"x": {"dtype": "float32", "shape": ["h", "w"]}}, {"h": side, "w": side}
    lines = "if x.shape[0] == 311:", "    if x.shape[1] == 523:", "        return x * 2", "return x + 1"
    with pytest.raises(CheckError, match=r"h=311, w=523"):
        build(tmp_path, inputs, *lines, dims=dims, scriptable=False)


@pytest.mark.parametrize(("factors", "verdict"), [("[2, 3]", "other values checked"), ("[2, 3, 5]", None)])
def test_a_loop_over_the_values_that_occur_must_have_seen_them_all(tmp_path, factors, verdict):
    lines = (
        "y, choice = self.embed(ids), ids % 2 + 2 * (ids * 3 == 231231)",
        "for index in choice.unique().tolist():",
        f"    y = torch.where((choice == index)[..., None], y * {factors}[index], y)",
        "return y",
    )
    if verdict:
        assert verdicts(build(tmp_path, IDS, *lines, scriptable=False)[0]) == {"model.py:12": verdict}
    else:
        with pytest.raises(CheckError, match=r"model\.py:12"):
            build(tmp_path, IDS, *lines, scriptable=False)


def test_a_branch_for_each_row_keeps_batching(tmp_path):
    lines = "y = self.embed(ids)", "for row in range(ids.shape[0]):", "    if ids[row, 0] * 3 + ids[row, 1] == 77:"
    entry, _ = build(tmp_path, IDS, *lines, "        y[row] = -y[row]", "return y")
    assert (entry.record.route, entry.record.unbatchable) == ("script", None)


@pytest.mark.parametrize(
    "test",
    [
        "ids[0, -1].item() == self.fc.settings.eos",
        "int(ids[0, 0]) in self.fc.settings.special",
        "(lambda: ids[0, 0].item())() == self.fc.settings.by_name['eos']",
        "any(self.fc.settings.eos in row for row in ids.tolist())",
    ],
)
def test_a_token_held_in_an_attribute_is_tried(tmp_path, test):
    lines = "y = self.embed(ids)", f"if {test}:", "    return -y", "return y"
    with pytest.raises(CheckError, match=r"model\.py:12"):
        build(tmp_path, IDS, *lines, scriptable=False)
