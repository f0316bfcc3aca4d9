"""A file of each released format opens, whole. Add a file for a new format; never change an old one."""

import json
import shutil
from pathlib import Path

import pytest

from triton_builder.core.manifest import HISTORY
from triton_builder.performance.measurement.results import BenchReport
from triton_builder.performance.tuning.results import TuneReport
from triton_builder.release.comparison.results import DiffReport
from triton_builder.release.deployment.history import History
from triton_builder.serving.repository.manifest_file import parse_manifest
from triton_builder.serving.settings import server_flags
from triton_builder.system.saved import read_saved
from triton_builder.system.storage.urls import open_remote

READERS = {
    "manifest": lambda path: parse_manifest(path.read_bytes(), str(path)),
    "deployments": lambda path: History.read(open_remote(str(path.rename(path.with_name(HISTORY)).parent))),
    "bench": lambda path: read_saved(BenchReport, path, "bench"),
    "diff": lambda path: read_saved(DiffReport, path, "diff"),
    "tune": lambda path: read_saved(TuneReport, path, "tune"),
}


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("*.json")), ids=lambda file: file.stem)
def test_nothing_is_lost(file, tmp_path):
    document = READERS[file.stem.partition("_")[0]](Path(shutil.copy(file, tmp_path)))
    stored = json.loads(file.read_text())
    assert document.model_dump(mode="json", exclude_unset=True, include=set(stored)) == stored


def test_an_earlier_manifest_gets_the_sizes_that_the_servers_flags_follow():
    fields = json.loads(Path(__file__).with_name("manifest_1.json").read_text()) | {"largest_request": 10**8}
    manifest = parse_manifest(json.dumps(fields).encode(), "m")
    assert server_flags([manifest], "26.08") == ["--http-max-input-size=600000000"]
    assert manifest.shared_memory_bytes >= 10**8
