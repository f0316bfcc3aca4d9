"""From a hand-written repository to one that is built, compared and deployed over it."""

import functools
import re
import shlex
import shutil

import numpy as np
import pytest
import torch

import triton_builder
from hand_written import edit, write_repository
from helpers import ROOT, config_of, contents, run
from triton_builder import InputError
from triton_builder.release.comparison.answers import Pair, measured
from triton_builder.serving.repository.manifest_file import parse_manifest


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The folder in which the how-to's commands have run."""
    folder = tmp_path_factory.mktemp("adopted")
    before = contents(write_repository(folder / "models"))
    how_to = (ROOT / "docs/existing-repositories.md").read_text().split("## From a hand-written")[1].split("\n## ")[0]
    lines = re.findall(r"^triton-builder (.+)$", how_to, re.MULTILINE)
    assert [line.split()[0] for line in lines] == ["lint", "init", "build", "diff"]
    for line in lines:
        done = run(*shlex.split(line, comments=True), cwd=folder)
        assert done.returncode == 0, done.stderr
    assert contents(folder / "models") == before
    return folder


def test_the_how_to_ends_in_a_plan_with_the_same_names_and_settings(project):
    assert list((project / "model_repository/encoder/1").glob("*.plan"))
    for name in ("encoder", "classifier", "pipeline"):
        old, new = (config_of(project / root / name) for root in ("models", "model_repository"))
        assert (list(new.input), list(new.output), new.max_batch_size) == (list(old.input), list(old.output), 8)
    encoder = config_of(project / "model_repository/encoder")
    assert (encoder.instance_group[0].count, encoder.dynamic_batching.max_queue_delay_microseconds) == (2, 300)


def test_deploy_takes_over_only_when_told_and_rollback_returns(project, tmp_path):
    live = shutil.copytree(project / "models", tmp_path / "live")
    before = contents(live)
    with pytest.raises(InputError) as refused:
        triton_builder.deploy(project / "model_repository", live, target="cpu")
    triton_builder.deploy(project / "model_repository", live, target="cpu", take_over=True, dry_run=True)
    assert ("--take-over" in refused.value.fix, contents(live)) == (True, before)

    with pytest.raises(InputError, match="only diff can show that 'embedding' stays"):
        triton_builder.deploy(project / "model_repository", live, target="cpu", take_over=True)
    report = triton_builder.deploy(project / "model_repository", live, target="cpu", take_over=True, force=True)
    assert {(model.previous_version, model.version) for model in report.models} == {(1, 2)}
    triton_builder.rollback(live, force=True)
    served = max(config_of(live / "encoder").version_policy.specific.versions)
    assert (live / f"encoder/{served}/model.onnx").read_bytes() == (
        project / "models/encoder/1/model.onnx"
    ).read_bytes()
    assert triton_builder.diff(project / "models", live, models=["pipeline"]).failures == []


def test_a_take_over_and_its_rollback_on_s3(project, bucket):
    files = {str(path): content for path, content in contents(project / "models").items() if content is not False}
    for key, content in files.items():
        bucket.put_object(Key=f"live/{key}", Body=content)
    bucket.put_object(Key="live/pipeline/1/.keep", Body=b"")
    live = f"s3://{bucket.name}/live"
    triton_builder.deploy(project / "model_repository", live, target="cpu", take_over=True, force=True)
    (restored,) = [model for model in triton_builder.rollback(live, force=True).models if model.name == "encoder"]
    served = bucket.Object(f"live/encoder/{restored.version}/model.onnx").get()["Body"].read()
    assert served == files["encoder/1/model.onnx"]


def test_a_take_over_is_refused_where_it_would_break_something(project, tmp_path):
    live = shutil.copytree(project / "models", tmp_path / "live")
    take_over = functools.partial(
        triton_builder.deploy, project / "model_repository", live, target="cpu", take_over=True, force=True
    )
    shutil.copytree(live / "pipeline", live / "pinning")
    edit(live, "pinning", "model_version: -1", "model_version: 1")
    with pytest.raises(InputError, match="pinning needs version 1 of encoder"):
        take_over()
    shutil.rmtree(live / "pinning")
    assert any("was any size" in note for note in take_over().notes)

    (live / "classifier/1/model.pt").unlink()
    with pytest.raises(InputError, match=r"model\.pt is gone"):
        triton_builder.rollback(live, force=True)
    shutil.copy(project / "models/encoder/config.pbtxt", live / "encoder")
    with pytest.raises(InputError, match="serves version 2 from deploy"):
        take_over()


def test_init_leaves_out_what_would_become_another_model(tmp_path):
    root = write_repository(tmp_path / "models")
    shutil.copytree(root / "encoder/1", root / "encoder/2")
    shutil.copytree(root / "encoder/1", root / "bare/1")
    edit(root, "encoder", "", "version_policy { all {} }")
    edit(root, "pipeline", "model_version: -1", "model_version: 1")
    report = triton_builder.init(root, tmp_path / "builder.yaml")
    notes = " ".join(report.notes)
    assert sorted(report.models) == ["classifier", "encoder"]
    assert all(said in notes for said in ("calls version 1 of encoder", "Left out bare", "only the newest, 2"))


def test_diff_with_data_notices_other_labels_and_a_model_that_is_gone(project, tmp_path):
    old, new = (shutil.copytree(project / "models", tmp_path / side) for side in ("old", "new"))
    for root, labels in ((old, "a\nb\nc\n"), (new, "b\na\nc\n")):
        (root / "classifier/labels.txt").write_text(labels)
        edit(root, "classifier", "dims: [3]", 'dims: [3] label_filename: "labels.txt"')
    shutil.rmtree(new / "pipeline")
    shutil.rmtree(new / "encoder")
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data/one.npz", IN__0=np.ones((1, 4), "float32"))
    report = triton_builder.diff(old, new, data=tmp_path / "data")
    assert report.failures == [
        "classifier: the labels of 'LOGITS__0' have changed",
        "encoder is gone",
        "pipeline is gone",
    ]


def test_diff_measures_other_weights_and_names_a_change_of_contract(project, tmp_path):
    other = write_repository(tmp_path / "other", seed=1)
    edit(other, "pipeline", "max_batch_size: 8", "max_batch_size: 4")
    report = triton_builder.diff(project / "models", other, save=tmp_path / "diff.json")
    models = {model.name: model for model in report.models}
    (vectors,), (classes,) = models["encoder"].outputs, models["classifier"].outputs
    assert (vectors.cosine < 0.9, classes.flipped > 0, bool(models["encoder"].moved_most)) == (True, True, True)
    assert (bool(models["pipeline"].breaks), {model.status for model in report.models}) == (True, {"changed"})
    page = triton_builder.report(
        project / "model_repository", diff=[tmp_path / "diff.json"], output=tmp_path / "r.html"
    )
    assert str(vectors) in page.read_text()


def test_changed_texts_have_a_word_error_rate():
    old, new = (np.array([[text], [b"the same"]], object) for text in (b"one two three four", b"one too three"))
    manifest = parse_manifest((ROOT / "tests/stored/manifest_1.json").read_bytes(), "m")
    ((change,), _) = measured([Pair("a request", {"text": old}, {"text": new})], manifest)
    assert (change.rows, change.changed_texts, change.word_error_rate) == (2, 1, 2 / 6)


def test_a_server_alone_is_enough_to_ask_validate_and_measure(project):
    row = np.float32([[1, 2, 3, 4]])
    expected = torch.jit.load(project / "models/classifier/1/model.pt")(torch.from_numpy(row)).detach()
    with triton_builder.serve(project / "models", server="embedded") as server:
        answer = triton_builder.infer(None, "classifier", {"IN__0": row}, url=server.grpc_url)
        validated = triton_builder.validate(url=server.grpc_url)
        (result,) = triton_builder.bench(
            url=server.grpc_url, models=["pipeline"], concurrency=[1], max_seconds=1
        ).results
    np.testing.assert_allclose(answer.outputs["LOGITS__0"], expected, atol=1e-6)
    assert {model.level for model in validated.models} == {"answers"}
    assert (result.requests > 0, result.errors, result.reference) == (True, 0, "idle server")
