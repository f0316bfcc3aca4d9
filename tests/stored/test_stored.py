"""A file of each released format opens, whole. Add a file for a new format; never change an old one."""

import json
import shutil
from pathlib import Path

import pytest

from triton_builder.core.manifest import HISTORY
from triton_builder.performance.measurement.results import BenchReport, read_saved
from triton_builder.performance.tuning.results import TuneReport
from triton_builder.release.deployment.history import History
from triton_builder.serving.repository.manifest_file import parse_manifest
from triton_builder.system.storage.urls import open_remote

READERS = {
    "manifest": lambda path: parse_manifest(path.read_bytes(), str(path)),
    "deployments": lambda path: History.read(open_remote(str(path.rename(path.with_name(HISTORY)).parent))),
    "bench": lambda path: read_saved(BenchReport, path, "bench"),
    "tune": lambda path: read_saved(TuneReport, path, "tune"),
}


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("*.json")), ids=lambda file: file.stem)
def test_nothing_is_lost(file, tmp_path):
    document = READERS[file.stem.partition("_")[0]](Path(shutil.copy(file, tmp_path)))
    assert document.model_dump(mode="json", exclude_unset=True) == json.loads(file.read_text())
