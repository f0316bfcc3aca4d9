"""A folder of recorded requests is checked beside the generated cases."""

import json

import numpy as np
import pytest
import safetensors.numpy

from helpers import run
from inline_models import IDS, SIGNAL, build
from triton_builder import CheckError, InputError
from triton_builder.core.cases import RECORDED
from triton_builder.system.cache.store import CASES
from triton_builder.system.case_files import read_cases

WITH_GAIN = SIGNAL | {"gain": {"dtype": "float32", "shape": ["batch"]}}
SCALED = "return self.fc(x) * gain[:, None, None]"
MARK = 0.123


@pytest.fixture
def requests(tmp_path):
    (tmp_path / "requests").mkdir()
    return tmp_path / "requests"


def signal(rows, steps):
    return np.full([rows, steps, 4], MARK, np.float32)


def recorded(entry):
    checks = entry.record.checks
    return {one.why.removeprefix(RECORDED): one.sizes for one in checks if one.why.startswith(RECORDED)}


def test_each_form_of_file_is_checked_and_none_is_published(tmp_path, requests):
    np.savez(requests / "a.npz", x=signal(1, 5).astype(float), gain=[2], output=signal(1, 5))
    safetensors.numpy.save_file({"x": signal(3, 7), "gain": np.ones([3, 1], np.float32)}, requests / "b.safetensors")
    body = [{"name": "x", "shape": [1, 6, 4], "data": [MARK] * 24}, {"name": "gain", "shape": [1, 1], "data": [[1]]}]
    (requests / "c.json").write_text(json.dumps({"inputs": body}), "utf-8-sig")
    (requests / ".DS_Store").write_text("")
    (requests / "d.wav").write_text("")
    entry, _ = build(tmp_path, WITH_GAIN, SCALED, examples="requests")
    assert recorded(entry) == {
        "requests/a.npz": {"batch": 1, "seq": 5},
        "requests/b.safetensors": {"batch": 3, "seq": 7},
        "requests/c.json": {"batch": 1, "seq": 6},
    }
    assert {"corner", "sweep"} <= {check.why for check in entry.record.checks}
    assert "Not checked, since they are not .json or .npz or .safetensors: requests/d.wav." in entry.record.notes
    assert not any((case.inputs["x"] == np.float32(MARK)).any() for case in read_cases(entry.folder / CASES))


def test_a_request_that_takes_a_lost_branch_fails_the_build_by_name(tmp_path, requests):
    np.savez(requests / "rare.npz", ids=[[9, 10, 1, 2]])
    lines = "y = self.embed(ids)", "if (ids[:, 0] * 3 + ids[:, 1] * 5 == 77).any():", "    return -y", "return y"
    with pytest.raises(CheckError, match=r"(?s)with the recorded request requests/rare.npz.*model.py:12"):
        build(tmp_path, IDS, *lines, scriptable=False, examples="requests/")


def test_a_request_that_changes_its_neighbours_turns_batching_off(tmp_path, requests):
    line = "return self.embed(ids) * (1 + (ids[:, 0] * 3 + ids[:, 1] * 5 == 77).any())"
    np.savez(requests / "rare.npz", ids=[[9, 10, 1, 2]])
    assert build(tmp_path, IDS, line)[0].record.unbatchable is None
    assert "depends on the other rows" in build(tmp_path, IDS, line, examples="requests")[0].record.unbatchable


def test_a_folder_goes_with_a_function(tmp_path, requests):
    (tmp_path / "make.py").write_text("def gains(batch):\n    return {'gain': [7.0] * batch}\n")
    np.savez(requests / "a.npz", x=signal(1, 5), gain=[2])
    entry, _ = build(tmp_path, WITH_GAIN, SCALED, examples=["make.py:gains", "requests"])
    assert list(recorded(entry)) == ["requests/a.npz"]
    assert read_cases(entry.folder / CASES)[0].inputs["gain"] == 7


@pytest.mark.parametrize(
    ("tensors", "complaint"),
    [
        ({"x": signal(1, 5)}, "requests/a.npz: it lacks the input 'gain'"),
        ({"x": signal(1, 5), "gian": [1]}, "did you mean 'gain'"),
        ({"x": signal(1, 13), "gain": [1]}, "it has seq=13, and that dim goes from 4 to 12"),
        ({"x": signal(2, 5), "gain": [1]}, r"'gain' has the shape \[1\], not \[2\]"),
        ({"x": signal(1, 5)[0], "gain": [1]}, r"'x' has the shape \[5, 4\], not \['batch', 'seq', 4\]"),
        ({"x": signal(1, 5), "gain": ["loud"]}, "'gain' is <U4, but is declared as float32"),
        (None, "found 0 requests in requests"),
    ],
)
def test_a_request_that_does_not_fit_is_named(tmp_path, requests, tensors, complaint):
    if tensors:
        np.savez(requests / "a.npz", **tensors)
    with pytest.raises(InputError, match=complaint):
        build(tmp_path, WITH_GAIN, SCALED, examples="requests")


@pytest.mark.parametrize(
    ("examples", "complaint"),
    [("absent", "there is no folder absent"), ("model.py", "is not FILE.py:NAME"), (["a.py:f", "b.npz"], "not with")],
)
def test_examples_that_name_nothing_usable(tmp_path, examples, complaint):
    with pytest.raises(InputError, match=complaint):
        build(tmp_path, WITH_GAIN, SCALED, examples=examples)


def test_a_new_request_is_checked_without_a_new_export(tmp_path, requests):
    np.savez(requests / "a.npz", x=signal(1, 5), gain=[2])
    build(tmp_path, WITH_GAIN, SCALED, examples="requests")
    assert run("build", "--server", "none", cwd=tmp_path).returncode == 0
    np.savez(requests / "b.npz", x=signal(1, 6), gain=[2])
    (model,) = json.loads(run("build", "--server", "none", "--json", cwd=tmp_path).stdout)["models"]
    assert model["steps"] == ["check", "publish"]


def test_all_requests_that_do_not_fit_are_named_at_once(tmp_path, requests):
    np.savez(requests / "a.npz", ids=[[1, 2, 3, 999999]])
    (requests / "b.json").write_text('{"inputs": [{"name": "ids", "shape": [1, 5], "data": [1, 2]}]}')
    with pytest.raises(InputError, match=r"(?s)2 of 2.*a.npz: PyTorch itself fails.*b.json: 'ids' has 2 values"):
        build(tmp_path, IDS, "return self.embed(ids)", examples="requests")
