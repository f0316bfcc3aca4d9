"""What is written to a destination, in which order, and what a failure leaves."""

import json
import shutil

import pytest

import triton_builder
from helpers import config_of, contents, run, statuses
from triton_builder import InputError, MachineError
from triton_builder.release.deployment.destination import Destination
from triton_builder.release.deployment.switch import require_seamless
from triton_builder.system.storage.remote_fsspec import FsspecRemote
from triton_builder.system.storage.urls import open_remote


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("triton_builder.release.deployment.switch.CLOCK_TICK", 0)


@pytest.fixture
def old(releases):
    return releases[0][0]


@pytest.fixture
def new(releases):
    return releases[1][0]


@pytest.fixture
def place(tmp_path):
    return tmp_path / "served [models]"


def served(place):
    return {
        path.parent.name: list(config_of(path.parent).version_policy.specific.versions)
        for path in place.glob("*/config.pbtxt")
    }


def pins(place):
    return {step.model_name: step.model_version for step in config_of(place / "both").ensemble_scheduling.step}


def weights(place, name):
    return (place / name / str(max(served(place)[name])) / "model.onnx").read_bytes()


def test_versions_come_beside_the_old_and_rollbacks_go_further_back(old, new, place):
    assert set(statuses(triton_builder.deploy(old, place)).values()) == {"added"}
    first = contents(place)
    assert (triton_builder.deploy(old, place).deployment, contents(place)) == (1, first)

    assert set(statuses(triton_builder.deploy(new, place)).values()) == {"updated"}
    assert served(place) == {"encoder": [1, 2], "decoder": [1, 2], "alone": [2], "both": [2]}
    assert pins(place) == {"encoder": 2, "decoder": 2}
    changed = {path.name for path, content in first.items() if contents(place)[path] != content}
    assert changed == {"config.pbtxt", "deployments.json"}

    assert triton_builder.rollback(place).deployment == 3
    assert served(place) == {"encoder": [2, 3], "decoder": [2, 3], "alone": [1], "both": [1]}
    assert pins(place) == {"encoder": 3, "decoder": 3}
    assert weights(place, "decoder") == (old / "decoder/1/model.onnx").read_bytes()
    with pytest.raises(InputError, match=r"no earlier deployment(.|\n)*--to(.|\n)*2 \(20\d\d-.* UTC\): .*alone 2"):
        triton_builder.rollback(place)
    triton_builder.rollback(place, to=2)
    assert weights(place, "decoder") == (new / "decoder/1/model.onnx").read_bytes()


def fail_at(monkeypatch, count):
    """Makes one write fail. Returns the paths written."""
    written, appearing = [], FsspecRemote._appearing

    def counted(self, path):
        written.append(path)
        if len(written) == count:
            raise MachineError("the disk is gone")
        return appearing(self, path)

    monkeypatch.setattr(FsspecRemote, "_appearing", counted)
    return written


def test_a_failure_at_any_write_leaves_whole_models_and_can_be_finished_or_undone(old, new, place, tmp_path):
    triton_builder.deploy(old, place)
    with pytest.MonkeyPatch.context() as patch:
        order = fail_at(patch, None)
        triton_builder.deploy(new, shutil.copytree(place, tmp_path / "counted"))
    assert [path.partition("/")[2] for path in order[-5:-1]] == ["config.pbtxt"] * 4
    assert order[-2] == "both/config.pbtxt"
    for count in range(1, len(order) + 1):
        broken = shutil.copytree(place, tmp_path / str(count))
        with pytest.MonkeyPatch.context() as patch:
            fail_at(patch, count)
            with pytest.raises(MachineError):
                triton_builder.deploy(new, broken)
        now = served(broken)
        assert all(
            (broken / f"{name}/{version}/triton-builder/manifest.json").exists()
            for name in now
            for version in now[name]
        )
        assert len(set(pins(broken).values())) == 1
        assert all(version in now[name] for name, version in pins(broken).items())
        if count % 2 and count > 1:  # the first write notes that a deployment has begun
            triton_builder.rollback(broken)
            assert is_serving(broken, old)
        else:
            triton_builder.deploy(new, broken)
            assert is_serving(broken, new)


def is_serving(place, repository):
    names = [name for name in ("alone", "decoder") if (place / name).exists()]
    return all(weights(place, name) == (repository / name / "1/model.onnx").read_bytes() for name in names)


def test_a_rollback_after_a_failed_upload_keeps_the_last_good_deployment(old, new, place):
    for repository in (old, new):
        triton_builder.deploy(repository, place)
    with pytest.MonkeyPatch.context() as patch:
        fail_at(patch, 3)
        with pytest.raises(MachineError):
            triton_builder.deploy(old, place)
    assert "had broken off" in triton_builder.rollback(place).notes[-1]
    assert is_serving(place, new)
    triton_builder.rollback(place)
    assert is_serving(place, old)


def test_a_rollback_that_breaks_off_is_finished_by_the_next(old, new, place, tmp_path):
    for repository in (old, new):
        triton_builder.deploy(repository, place)
    with pytest.MonkeyPatch.context() as patch:
        order = fail_at(patch, None)
        triton_builder.rollback(shutil.copytree(place, tmp_path / "counted"))
    for count in range(1, len(order) + 1):
        broken = shutil.copytree(place, tmp_path / str(count))
        with pytest.MonkeyPatch.context() as patch:
            fail_at(patch, count)
            with pytest.raises(MachineError):
                triton_builder.rollback(broken)
        triton_builder.rollback(broken)
        assert is_serving(broken, old)


def test_rollbacks_get_past_a_model_that_was_added_and_one_that_was_retired(old, new, repository, place):
    for one in (old, new, repository):
        triton_builder.deploy(one, place)
    shutil.rmtree(place / "alone")
    for expected in (new, old):
        triton_builder.rollback(place)
        assert is_serving(place, expected)


def test_a_deleted_models_numbers_are_not_used_again(old, new, place):
    triton_builder.deploy(old, place)
    shutil.rmtree(place / "alone")
    triton_builder.deploy(new, place)
    assert served(place)["alone"] == [2]
    with pytest.raises(InputError, match="alone/1 is gone"):
        triton_builder.rollback(place)


def test_two_versions_of_a_python_step_do_not_share_other_parameters(old, place):
    triton_builder.deploy(old, place)
    live = Destination(open_remote(str(place))).survey(())
    changed = live["encoder"].manifest.model_copy(update={"python_config": "other"})
    with pytest.raises(InputError, match="the deployed both needs encoder as it is now"):
        require_seamless(live, {"encoder": changed}, force=True)


def test_a_first_deployment_that_fails_leaves_nothing(old, place, monkeypatch):
    fail_at(monkeypatch, 9)
    with pytest.raises(MachineError):
        triton_builder.deploy(old, place)
    assert list(place.iterdir()) == []


def test_a_change_that_clients_would_notice_needs_force(spec, repository, place):
    triton_builder.deploy(repository, place)
    triton_builder.build(spec, ["models.m.batching=false"], server="none")
    before = contents(place)
    with pytest.raises(InputError, match="batching would be turned off, so some requests will fail"):
        triton_builder.deploy(repository, place)
    assert contents(place) == before
    assert "some requests will fail" in triton_builder.deploy(repository, place, force=True).notes[0]


def test_refusals(old, place, tmp_path):
    shutil.copytree(old, place)
    with pytest.raises(InputError, match="was not put there by deploy"):
        triton_builder.deploy(old, place)
    assert contents(place) == contents(old)
    for inside in (old / "inner", f"file://{old}/inner"):
        with pytest.raises(InputError, match="inside the repository"):
            triton_builder.deploy(old, inside)
    with pytest.raises(InputError, match="lacks a slash"):
        triton_builder.deploy(old, "s3:/bucket/models")
    triton_builder.deploy(old, tmp_path / "deployed")
    with pytest.raises(InputError, match="is a place that deploy writes"):
        triton_builder.validate(tmp_path / "deployed")
    with pytest.raises(InputError, match="nothing has been deployed"):
        triton_builder.rollback(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_a_version_that_was_deleted_is_not_served_again(old, new, place):
    for repository in (old, new):
        triton_builder.deploy(repository, place)
    (place / "alone/1/model.onnx").unlink()
    before = contents(place)
    with pytest.raises(InputError, match=r"alone/1/model\.onnx is gone"):
        triton_builder.rollback(place)
    assert contents(place) == before


def test_the_commands_on_s3_and_the_lock(old, new, bucket):
    url = f"s3://{bucket.name}/prod"
    assert "Deployment 1 is in" in run("deploy", ".", url, cwd=old).stdout
    bucket.put_object(Key="prod/deploy.lock", Body=b"")
    done = run("deploy", new, url)
    assert (done.returncode, f"delete {url}/deploy.lock" in done.stderr) == (2, True)
    bucket.Object("prod/deploy.lock").delete()
    triton_builder.deploy(new, url)
    (alone,) = [one for one in json.loads(run("rollback", url, "--json").stdout)["models"] if one["name"] == "alone"]
    assert alone == {"name": "alone", "status": "restored", "version": 1, "previous_version": 2, "answers": []}


def test_a_new_version_writes_nothing_that_would_reload_the_served_one(old, new, place):
    def beside_the_versions():
        paths = [path for path in (place / "alone").rglob("*") if path != place / "alone/config.pbtxt"]
        return {path: path.stat().st_ctime_ns for path in paths if not path.relative_to(place).parts[1].isdecimal()}

    triton_builder.deploy(old, place)
    before = beside_the_versions()
    triton_builder.deploy(new, place)
    assert beside_the_versions() == before != {}


def test_pruning_keeps_what_is_served_and_what_rollback_needs(old, new, place):
    for repository in (old, new, old, new):
        triton_builder.deploy(repository, place)
    (place / "alone/2/notes.txt").write_text("the user's")
    before = contents(place)
    planned = triton_builder.prune(place, keep=1, dry_run=True)
    assert contents(place) == before
    assert triton_builder.prune(place, keep=1).models == planned.models
    assert {(tuple(model.kept), tuple(model.removed)) for model in planned.models} == {((3, 4), (1, 2))}
    assert not (place / "alone/1").exists()
    assert [path.name for path in (place / "alone/2").iterdir()] == ["notes.txt"]
    listed = json.loads(run("deployments", place, "--json").stdout)["deployments"]
    assert [(one["restorable"], one["served"]) for one in listed] == [(False, False)] * 2 + [
        (True, False),
        (True, True),
    ]
    triton_builder.rollback(place)
    assert is_serving(place, old)
    for sample in config_of(place / "decoder").model_warmup[0].inputs.values():
        assert (place / "decoder/warmup" / sample.input_data_file).exists()
    with pytest.raises(InputError, match="is gone"):
        triton_builder.rollback(place)


def test_pruning_after_a_rollback_keeps_the_next_ones_versions(old, new, place):
    for repository in (old, new, old, new):
        triton_builder.deploy(repository, place)
    triton_builder.rollback(place)
    assert "alone" in run("prune", place, "--keep=1").stdout
    triton_builder.rollback(place)
    assert (served(place)["alone"], is_serving(place, new)) == ([2], True)


def test_a_destination_in_the_first_layout_is_served_again_and_pruned(old, new, place):
    triton_builder.deploy(old, place)
    for folder in place.glob("*/1/triton-builder"):
        model = folder.parents[1]
        (folder / "manifest.json").rename(model / "manifest.1.json")
        (folder / "config.pbtxt").rename(model / "config.1.pbtxt")
        shutil.rmtree(folder)  # with its cases, which that layout did not hold
        shutil.rmtree(model / "warmup", ignore_errors=True)
        for file in (old / model.name).glob("warmup/*"):
            (model / "warmup").mkdir(exist_ok=True)
            shutil.copy(file, model / f"warmup/1.{file.name}")
    triton_builder.deploy(new, place)
    triton_builder.rollback(place)
    assert is_serving(place, old)
    assert config_of(place / "alone").model_warmup[0].inputs["signal"].input_data_file == "1.signal.0.bin"
    for repository in (new, old):
        triton_builder.deploy(repository, place)
    triton_builder.prune(place, keep=1)
    assert sorted(path.name for path in (place / "alone").iterdir()) == ["3", "4", "config.pbtxt", "warmup"]


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_folder_may_have_two_colons_in_its_name(old, tmp_path, prefix):
    triton_builder.deploy(old, f"{prefix}{tmp_path}/a::b")
    assert [path.name for path in tmp_path.iterdir()] == ["a::b"]
    assert served(tmp_path / "a::b")
