"""What the machine lacks or refuses is a MachineError, from Python as from the command."""

import errno
import json
import sys

import pytest

import triton_builder
from helpers import export, write_spec
from triton_builder import MachineError


@pytest.mark.parametrize("job", ["build", "cache", "report", "init"])
def test_a_place_that_cannot_be_written(spec, repository, tmp_path, monkeypatch, job):
    (blocked := tmp_path / "file").touch()  # unlike permissions, this stops root too
    if job == "cache":
        monkeypatch.setenv("TRITON_BUILDER_CACHE", str(blocked / "cache"))
    jobs = {
        "build": lambda: triton_builder.build(spec, repository=blocked / "inner/models", server="none"),
        "cache": lambda: triton_builder.build(spec, server="none"),
        "report": lambda: triton_builder.report(repository, blocked / "inner/report.html"),
        "init": lambda: triton_builder.init(f"{spec.parent}/model.py:Plain", blocked / "inner/builder.yaml"),
    }
    with pytest.raises(MachineError, match=str(blocked)) as caught:
        jobs[job]()
    assert (caught.value.exit_status, caught.value.__cause__.errno) == (3, errno.ENOTDIR)


def test_a_package_that_a_factory_lacks(tmp_path):
    spec = write_spec(tmp_path)
    (tmp_path / "model.py").write_text("import absent_package")
    with pytest.raises(MachineError, match=r"model.py:1\)\npip install absent_package"):
        export(spec)


def test_a_package_that_transformers_lacks(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    (tmp_path / "net").mkdir()
    (tmp_path / "net/config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    (tmp_path / "net/model.safetensors").touch()
    with pytest.raises(MachineError, match=r"\npip install timm$"):
        triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml")
