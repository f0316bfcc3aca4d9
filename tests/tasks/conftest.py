"""Builds that several modules serve. Each is made once, by the first of pytest-xdist's workers that needs it."""

import os
import pickle

import filelock
import pytest

import task_builds
from tiny_transformers import save_sentence_encoder


def built_once(factory, build):
    base = factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / build.__name__
    with filelock.FileLock(f"{folder}.lock"):
        if not (report := folder / "report.pickle").exists():
            folder.mkdir(exist_ok=True)
            (folder / "cache path").write_text(os.environ["TRITON_BUILDER_CACHE"])
            report.write_bytes(pickle.dumps(build(folder)))
        return pickle.loads(report.read_bytes())


@pytest.fixture(scope="session")
def generate_build(tmp_path_factory):
    return built_once(tmp_path_factory, task_builds.build_generate)


@pytest.fixture
def cached_generate_spec(generate_build, monkeypatch):
    """Each of pytest-xdist's workers has its own cache, so this changes to that of the one that made the build."""
    folder = generate_build.repository.parent
    monkeypatch.setenv("TRITON_BUILDER_CACHE", (folder / "cache path").read_text())
    return folder / "builder.yaml"


@pytest.fixture(scope="session")
def single_pass_build(tmp_path_factory):
    return built_once(tmp_path_factory, task_builds.build_single_pass)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The model and the tokenizer of `generate_build`."""
    return task_builds.save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """Those of the task `embed`."""
    return save_sentence_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    return task_builds.save_vision(tmp_path_factory.mktemp("vision"))
