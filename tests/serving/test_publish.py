import json
import subprocess
import sys

import pytest

import triton_builder
from helpers import contents, statuses
from triton_builder import InputError, MachineError
from triton_builder.serving.repository.publish import Repository

DIE_AT_THE_SECOND_MODEL = """
import os, pathlib, sys
from triton_builder.serving.repository import publish
repository, how = publish.Repository(pathlib.Path(sys.argv[1])), sys.argv[2]
exchange, rename = publish.exchange, pathlib.Path.rename

def die_or(operation):
    return lambda source, target: os.kill(os.getpid(), 9) if target.name == "b" else operation(source, target)

publish.exchange = die_or(exchange) if how == "exchange" else lambda *_: False
pathlib.Path.rename = die_or(rename)
with repository.locked():
    for name in "abc":
        (repository.staged / name).mkdir(parents=True)
        (repository.staged / name / "file").write_text("new")
    repository.publish(["a", "b", "c"])
"""


@pytest.mark.parametrize(("how", "after_kill"), [("exchange", "new old old"), ("rename", "new old")])
def test_the_next_command_finishes_an_interrupted_exchange(tmp_path, how, after_kill):
    root = tmp_path / "repository"
    for name in "abc":
        (root / name).mkdir(parents=True)
        (root / name / "file").write_text("old")

    def versions():
        return " ".join((folder / "file").read_text() for folder in sorted(root.iterdir()))

    assert subprocess.run([sys.executable, "-c", DIE_AT_THE_SECOND_MODEL, root, how]).returncode == -9
    assert versions() == after_kill
    Repository(root).open()
    assert versions() == "new new new"


def test_the_users_files_and_the_root_itself_stay(spec, repository):
    mine = [repository / name for name in ("README.md", "other/config.pbtxt", "m/labels.txt", "m/1/notes/a.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    inode = repository.stat().st_ino
    triton_builder.build(spec, ["models.m.version=2"], server="none")
    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert (repository / "m/2/model.onnx").exists()
    assert not (repository / "m/1/model.onnx").exists()
    assert repository.stat().st_ino == inode


@pytest.mark.parametrize("fault", ["no manifest", "damaged manifest", "newer manifest", "name taken"])
def test_what_the_tool_did_not_write_is_not_replaced(spec, repository, fault):
    manifest = repository / "m/manifest.json"
    if fault == "no manifest":
        manifest.unlink()
    elif fault == "damaged manifest":
        manifest.write_text("{")
    elif fault == "newer manifest":
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    else:
        (repository / "m/2").mkdir()
        (repository / "m/2/model.onnx").write_text("mine")
    before = contents(repository)
    with pytest.raises(InputError):
        triton_builder.build(spec, ["models.m.version=2"], server="none")
    assert contents(repository) == before


def test_an_altered_model_is_restored(spec, repository):
    before = contents(repository)
    (repository / "m/1/model.onnx").write_text("damaged")
    assert statuses(triton_builder.build(spec, server="none")) == {"m": "cached"}
    assert contents(repository) == before


def test_only_an_explicit_cpu_target_replaces_a_gpu_plan(spec, repository, monkeypatch):
    monkeypatch.setattr("triton_builder.system.hardware.find_gpu", lambda: None)
    manifest = repository / "m/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"platform": "tensorrt_plan", "fingerprint": ""}))
    with pytest.raises(MachineError, match="--target cpu"):
        triton_builder.build(spec, target="auto", server="none")
    assert statuses(triton_builder.build(spec, target="cpu", server="none")) == {"m": "cached"}


def test_leftovers_are_pointed_out(spec, repository):
    (repository / ".ipynb_checkpoints").mkdir()
    spec.write_text(spec.read_text().replace("  m:", "  renamed:"))
    report = triton_builder.build(spec, server="none")
    assert statuses(report) == {"renamed": "cached"}
    assert [note.split()[0] for note in report.notes] == ["m", ".ipynb_checkpoints"]
