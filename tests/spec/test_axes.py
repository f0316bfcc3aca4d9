"""Dims that start at 0, and axes that derive from dims."""

import pytest
import torch

from helpers import X, export, load, write_spec
from triton_builder import InputError
from triton_builder.core.axes import solve
from triton_builder.formats import load_project

DIMS = {"batch": {"max": 3}, "seq": {"min": 4, "opt": 16, "max": 42}, "past": {"min": 0, "max": 9}, "steps": "seq//4"}
INPUTS = {
    "x": X,
    "skip": {"dtype": "float32", "shape": ["batch", "steps", 8]},
    "mask": {"dtype": "int64", "shape": ["batch", "past+steps"], "range": [0, "steps * 2"]},
}


def test_derived_axes_reach_the_contract_and_the_profile(tmp_path):
    entry = export(write_spec(tmp_path, "Strided", {"m": {"inputs": INPUTS, "format": "tensorrt"}}, dims=DIMS))
    shapes = [tensor.shape[1:] for tensor in entry.record.contract.tensors]
    assert shapes == [("seq", 8), ("seq // 4", 8), ("past + seq // 4",), ("seq // 4", 8), ()]
    assert entry.record.plans[0].profiles[0]["mask"] == [[1, 1], [2, 8], [3, 19]]
    assert load(entry)(torch.ones(1, 7, 8), torch.ones(1, 1, 8), torch.ones(1, 1).long())[0].tolist() == [[[2] * 8]]


@pytest.mark.parametrize(
    ("dims", "axis", "said"),
    [
        ({}, "seq / 4", r"with \+ - \* and //"),
        ({}, "64 - seq", "so that it grows"),
        ({}, "seq // 0", "a number above 0"),
        ({}, "__import__('os')", "expected a dim's name"),
        ({}, "seq - 5", "negative at"),
        ({}, "sec + 1", "no dim 'sec'; did you mean 'seq'"),
        ({"a": "b + 1", "b": "a + 1"}, "a", "not in a circle"),
        ({"batch": {"min": 0, "max": 2}}, "seq", "no empty batch"),
    ],
)
def test_an_unsound_axis_is_refused(tmp_path, dims, axis, said):
    inputs = {"x": X, "z": {"dtype": "float32", "shape": ["batch", axis]}}
    with pytest.raises(InputError, match=said):
        load_project(write_spec(tmp_path, models={"m": {"inputs": inputs}}, dims=DIMS | dims))


def test_sizes_are_solved_from_lengths():
    ranges = {"past": range(10), "seq": range(4, 43)}
    assert solve([("past + seq", 12), ("seq", 9)], ranges) == {"seq": 9, "past": 3}
    assert solve([("seq // 4", 3), ("seq // 3", 5)], ranges) == {"seq": 15}
    assert sum(solve([("past + seq", 50)], ranges).values()) == 50
