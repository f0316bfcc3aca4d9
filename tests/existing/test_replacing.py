"""Nothing replaces a model, or the vectors in a user's index, unasked."""

import contextlib
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import triton_builder
from hand_written import Pooling, save_encoder
from helpers import config_of, contents
from triton_builder import InputError

UNSERVED = {"target": "cpu", "server": "none"}


def drafted(folder, seed):
    folder.mkdir()
    torch.manual_seed(seed)
    save_encoder(Pooling(), folder / "encoder.onnx")
    return triton_builder.init(folder / "encoder.onnx", folder / "builder.yaml").spec


def test_a_second_spec_replaces_nothing_and_its_vectors_need_force(tmp_path):
    first, second = drafted(tmp_path / "first", 0), drafted(tmp_path / "second", 1)
    repository, live = tmp_path / "models", tmp_path / "live"
    triton_builder.build(first, repository=repository, **UNSERVED)
    triton_builder.deploy(repository, live)
    built, deployed = contents(repository), contents(live)
    with pytest.raises(InputError, match="another spec"):
        triton_builder.build(second, repository=repository, **UNSERVED)
    assert contents(repository) == built

    triton_builder.build(second, repository=repository, replace=True, **UNSERVED)
    with pytest.raises(InputError, match="would not match the served ones"):
        triton_builder.deploy(repository, live)
    (planned,) = triton_builder.deploy(repository, live, dry_run=True).models
    assert (planned.answers[0].cosine < 0.9, contents(live)) == (True, deployed)
    assert triton_builder.deploy(repository, live, force=True).models[0].version == 2


def test_vectors_of_weights_that_nothing_identifies_need_force(tmp_path):
    """Each build has other sizes, so the two have recorded no request in common."""

    class Embedder(Pooling):
        def forward(self, x):
            return {"embedding": super().forward(x)}

    for seed, longest in enumerate((9, 20)):
        torch.manual_seed(seed)
        examples = [{"x": torch.randn(shape)} for shape in ((1, longest - 5, 4), (2, longest, 4))]
        keys = {"name": "m", "repository": tmp_path / f"models{seed}", **UNSERVED}
        triton_builder.build(Embedder(), examples=examples, **keys)
    triton_builder.deploy(tmp_path / "models0", tmp_path / "live")
    notes = triton_builder.deploy(tmp_path / "models1", tmp_path / "live", force=True).notes
    assert any("may have other weights" in note for note in notes)


def test_a_mapping_is_a_spec(tmp_path):
    spec = yaml.safe_load(drafted(tmp_path / "project", 0).read_text())
    with contextlib.chdir(tmp_path / "project"):
        report = triton_builder.build(spec, repository=tmp_path / "models", **UNSERVED)
    assert [(model.name, model.level) for model in report.models] == [("encoder", "checked")]


def test_an_added_model_leaves_the_specs_own_lines_alone(tmp_path):
    spec = drafted(tmp_path / "project", 0)
    spec.write_text("# ours\n" + spec.read_text())
    before = spec.read_text().splitlines()
    triton_builder.init(shutil.copy(spec.with_name("encoder.onnx"), spec.with_name("other.onnx")), spec, add=True)
    after = iter(spec.read_text().splitlines())
    assert all(line in after for line in before)
    assert [model.name for model in triton_builder.build(spec, dry_run=True, **UNSERVED).models] == ["encoder", "other"]


def test_a_module_that_no_file_defines(tmp_path):
    class InNotebook(torch.nn.Module):
        def forward(self, batch):
            return (batch["frames"] * 3).sin().sum(1)

    examples = [{"batch": {"frames": torch.randn(shape)}} for shape in ((1, 3, 4), (4, 20, 4))]
    triton_builder.build(InNotebook(), examples=examples, name="m", repository=tmp_path, **UNSERVED)
    frames = torch.randn(3, 11, 4)
    (answer,) = onnxruntime.InferenceSession(tmp_path / "m/1/model.onnx").run(None, {"batch_frames": frames.numpy()})
    np.testing.assert_allclose(answer, InNotebook()({"frames": frames}), atol=1e-5)
    assert config_of(tmp_path / "m").max_batch_size == 4


@pytest.mark.parametrize(
    ("module", "examples", "said"),
    [
        (Pooling(), [], "needs examples"),
        (Pooling(), [{"frames": "text"}], "not a tensor"),
        (Pooling(), [{"frames": torch.ones(1, 2, 4)}, {"frames": torch.ones(1, 4)}], "example 2"),
        (print, [], "not a builtin_function_or_method"),
    ],
)
def test_a_module_that_cannot_be_built_is_refused(tmp_path, module, examples, said):
    with pytest.raises(InputError, match=said):
        triton_builder.build(module, examples=examples, repository=tmp_path, **UNSERVED)
