"""`infer` on a tensor model."""

import json

import numpy as np
import pytest
import torch

import triton_builder
from helpers import run, save_weights
from inline_models import IDS, build
from triton_builder import InputError


def test_numbers_as_json_and_from_a_file(repository, tmp_path):
    x, mask = torch.randn(2, 4, 8), torch.tensor([True, True, True, False])
    np.save(tmp_path / "x.npy", x.double())
    done = run(
        "infer",
        repository,
        "m",
        f"x=@{tmp_path}/x.npy",
        "t=0.5",
        "t=2",
        "mask=[1,1,1,0]",
        "--json",
        "--server=embedded",
    )
    want = save_weights(tmp_path, "Masked")(x=x, t=torch.tensor([0.5, 2]), mask=mask.expand(2, 4))
    first = next(iter(want.values() if isinstance(want, dict) else want))
    assert torch.allclose(torch.tensor(json.loads(done.stdout)["outputs"]["y"]), first, atol=1e-5)


def test_without_inputs_a_recorded_case_is_sent(repository):
    printed = run("infer", repository, "m", "--server=embedded").stdout
    assert [line.split()[0] for line in printed.splitlines() if line[:1].isalpha()] == ["y", "mean", "count"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"maks": 1}, "did you mean 'mask'"),
        ({"mask": None}, "m needs mask"),
        ({"mask": "[2]"}, "mask: its values do not all fit bool"),
        ({"t": "soon"}, "t: it takes float32 numbers"),
        ({"x": "[[1, 2], [3]]"}, "x: it takes float32 numbers"),
        ({"x": [1, 2]}, r"x: it has the shape \[1, 1, 2\], and the model takes \[batch, seq, 8\]"),
    ],
)
def test_a_wrong_input_is_refused_before_a_server_starts(repository, changes, said):
    inputs = {"x": np.zeros([4, 8]), "t": 1, "mask": [True] * 4} | changes
    with pytest.raises(InputError, match=said):
        triton_builder.infer(repository, "m", {name: value for name, value in inputs.items() if value is not None})


def test_a_size_outside_the_dims_is_refused_in_one_sentence(repository):
    inputs = {"x": np.zeros([999, 8]), "t": 1, "mask": [True] * 999}
    said = r"refuses it: the size of 'seq' \(axis 1 of input 'x'\) must be from 4 to 64, in steps of 2$"
    with pytest.raises(InputError, match=said):
        triton_builder.infer(repository, "m", inputs, server="embedded")


def test_the_nan_of_a_plan_is_explained(tmp_path):
    build(tmp_path, IDS, "return self.embed(ids).mean(1)", format="tensorrt")
    run("build", tmp_path / "builder.yaml", "--server=none")
    done = run("infer", tmp_path / "model_repository", "m", "ids=[5,6,7,-1]", "--server=embedded")
    assert "nan" in done.stdout
    assert "an index outside its table" in done.stderr
