import json

import pytest
import torch
import yaml

import triton_builder
import zoo
from helpers import export, load, prefixed, run, write_readme_example
from triton_builder import InputError
from triton_builder.formats import load_project

NETS = """
import torch

print("chatter")


def image(label):
    return torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(2 * 26 * 26, 3))


class Fussy(torch.nn.Module):
    def forward(self, x):
        return x.view(-1, 7, 11, 13)
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(NETS)


def test_a_factory_with_its_checkpoint_from_another_folder(tmp_path):
    write_readme_example(tmp_path)
    options = ["--arg", "classes=10", "--checkpoint", "weights.pt", "-o", "deploy/spec.yaml", "--json"]
    assert json.loads(run("init", "model.py:Classifier", *options).stdout)["models"] == ["classifier"]
    classify = load(export(tmp_path / "deploy/spec.yaml", "classifier"))
    assert classify(torch.full([3, 100], 999))[0].shape == (3, 10)


def test_an_image_size_is_found_and_text_stays_text(tmp_path, capsys):
    label = "a: b # c\n\n- [d"
    project = load_project(triton_builder.init("nets.py:image", args={"label": label}).spec)
    assert project.spec.sources["image"].args == {"label": label}
    assert project.spec.models["image"].inputs["input"].shape == ["batch", 1, 28, 28]
    assert capsys.readouterr().out == ""


def test_inputs_that_cannot_be_guessed_are_left_to_do():
    report = triton_builder.init("nets.py:Fussy")
    assert "TODO" in report.notes[0]
    with pytest.raises(InputError, match="no dim 'TODO'"):
        load_project(report.spec)


def test_dict_and_tuple_arguments_become_inputs(tmp_path):
    (tmp_path / "nested.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, batch, state):\n"
        "        hidden, cell = state\n"
        "        return batch['frames'] + hidden * cell\n"
    )
    (model,) = yaml.safe_load(triton_builder.init("nested.py:Net").spec.read_text())["models"].values()
    assert [tensor["argument"] for tensor in model["inputs"].values()] == ["batch.frames", "state.0", "state.1"]


def test_a_spec_is_never_overwritten(tmp_path):
    (tmp_path / "builder.yaml").write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        triton_builder.init("nets.py:Fussy")
    assert (tmp_path / "builder.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("source", "said"),
    [("nets.py", "nets.py:NAME"), ("nets.py:imag", "did you mean 'image'"), ("out/x.onnx", "does not exist")],
)
def test_a_wrong_source_writes_nothing(tmp_path, source, said):
    with pytest.raises(InputError, match=said):
        triton_builder.init(source)
    assert not (tmp_path / "builder.yaml").exists()


def test_inspect_shows_layout_prefixes_dtypes_and_ema():
    state = prefixed("[net].", zoo.Plain()) | prefixed("net_ema.", zoo.Plain().bfloat16())
    torch.save({"model": state, "optimizer": {"state": {0: {"step": torch.zeros(1)}}}}, "w.pt")
    lines = [line.split() for line in run("inspect", "w.pt").stdout.splitlines()]
    assert lines[0][:2] == ["w.pt:", "torch.save;"]
    assert ["model.[net].", "2", "72", "float32"] in lines
    assert ["model.net_ema.", "2", "72", "bfloat16", "EMA"] in lines
    assert ["optimizer.", "1", "1", "float32"] in lines
    assert lines[-1] == ["EMA:", "yes,", "under", "'model.net_ema.'"]
