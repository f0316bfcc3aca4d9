"""A model that samples is compared on the same noise, and served with fresh noise."""

import json

import pytest
import torch
import yaml

import triton_builder
import zoo
from helpers import DIMS, X, export, load, run, write_spec
from inline_models import SIGNAL, build
from triton_builder import CheckError
from triton_builder.sources.eager.noise import FixedNoise

X_ONES = torch.ones(2, 4, 4)
DRAWS = [
    "torch.randn_like(y)",
    "torch.rand(y.shape[0], y.shape[1], 1)",
    "torch.distributions.Normal(y, y.exp(), validate_args=False).rsample()",
    "torch.bernoulli(y.sigmoid())",
    "torch.randint(0, 9, y.shape)",
]


def assert_is_fresh(entry):
    served = load(entry)
    assert not torch.equal(served(X_ONES)[0], served(X_ONES)[0])
    assert (entry.record.random_outputs, entry.record.unbatchable) == (["output"], None)


@pytest.mark.parametrize("form", ["torchscript", "onnx"])
@pytest.mark.parametrize("draw", DRAWS)
def test_it_is_checked_batched_and_fresh(tmp_path, form, draw):
    entry, _ = build(tmp_path, SIGNAL, "y = self.fc(x)", f"return y + {draw}", format=form)
    assert_is_fresh(entry)
    assert max(error for check in entry.record.checks for error in check.errors.values()) < 1e-5


def test_a_categorical_draw_needs_torchscript(tmp_path):
    line = "return torch.multinomial(x.flatten(1).softmax(-1), 8, True)"
    assert_is_fresh(build(tmp_path, SIGNAL, line)[0])
    with pytest.raises(CheckError, match="Multinomial cannot be given PyTorch's noise"):
        build(tmp_path, SIGNAL, line, format="onnx")


def test_a_wrong_scale_of_the_noise_is_found(tmp_path):
    lines = ["return x + torch.randn_like(x) * (2 if torch.jit.is_tracing() else 1)"]
    with pytest.raises(CheckError, match="differs from PyTorch"):
        build(tmp_path, SIGNAL, *lines, scriptable=False)


def test_a_branch_on_noise_is_not_frozen(tmp_path):
    lines = "if torch.rand(()) < 0.5:", "    return -x", "return x"
    with pytest.raises(CheckError, match=r"froze a random value at model.py:11"):
        build(tmp_path, SIGNAL, *lines, scriptable=False)


def test_a_model_that_seeds_itself_is_not_served_with_fresh_noise(tmp_path):
    with pytest.raises(CheckError, match="differs from PyTorch"):
        build(tmp_path, SIGNAL, "torch.manual_seed(1)", "return x + torch.randn_like(x)", scriptable=False)


@pytest.mark.parametrize(
    "line",
    [
        "return x + __import__('random').random()",
        "return torch.nn.functional.dropout(x + torch.randn_like(x), 0.1)",
        "return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)",
    ],
)
def test_other_randomness_is_refused(tmp_path, line):
    with pytest.raises(CheckError, match="does not repeat itself"):
        build(tmp_path, SIGNAL, line)


def test_rejection_sampling_ends_with_an_error():
    def draw():
        while torch.rand(()) != 0:
            pass

    with FixedNoise(), pytest.raises(RuntimeError, match="keeps drawing"):
        draw()


def test_an_onnx_file_that_samples(tmp_path):
    names = {"input_names": ["x"], "output_names": ["sample", "mean"], "dynamic_axes": {"x": [0, 1]}}
    torch.onnx.export(zoo.Samples().eval(), (torch.ones(2, 4, 8),), tmp_path / "vae.onnx", dynamo=False, **names)
    model = {"source": "vae", "format": "onnx", "inputs": {"x": X}}
    spec = {"sources": {"vae": {"checkpoint": "vae.onnx"}}, "dims": DIMS, "models": {"m": model}}
    (tmp_path / "builder.yaml").write_text(yaml.safe_dump(spec))
    entry = export(tmp_path / "builder.yaml")
    served = load(entry)
    (sample, mean), (other, _) = served(torch.ones(4, 64, 8)), served(torch.ones(4, 64, 8))
    assert (entry.record.random_outputs, entry.record.unbatchable) == (["sample"], None)
    assert float((sample - mean).std()) == pytest.approx(0.5, rel=0.2)
    assert not torch.equal(sample, other)


def test_triton_validates_and_benches_it_alone_and_in_an_ensemble(tmp_path):
    after = {"source": "Plain", "inputs": {"x": {"from": "vae.sample"}}}
    models = {"vae": {"source": "Samples", "format": "tensorrt"}, "after": after}
    report = triton_builder.build(write_spec(tmp_path, "Plain", models, ensembles={"both": ["vae", "after"]}))
    repository = tmp_path / "model_repository"
    manifests = {name: json.loads((repository / name / "manifest.json").read_text()) for name in (*models, "both")}
    assert {name: one["random_outputs"] for name, one in manifests.items()} == {
        "vae": ["sample"],
        "after": [],
        "both": ["output"],
    }
    assert {model.level for model in report.models} == {"served"}
    assert run("bench", repository, "--concurrency", "2", "--window", "0.1", "--max-seconds", "0.5").returncode == 0
