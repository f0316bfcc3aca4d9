"""Whatever a factory depends on, a change to it is noticed, and nothing else is."""

import http.server
import json
import os
import py_compile
import shutil
import threading

import numpy as np
import pytest
import safetensors.numpy
import torch
import yaml

import triton_builder
from helpers import cached_entry
from triton_builder.core.errors import MachineError
from triton_builder.system.cache.facts import MachineState
from triton_builder.system.cache.store import Cache, Entry
from triton_builder.system.cache.upkeep import prune
from triton_builder.system.digests import Digests
from triton_builder.system.network import offline_if

FACTORY = """
import glob, json, os, pathlib, sys, tempfile
import safetensors.torch, torch
from helper import FACTOR
sys.path.append(os.path.join(os.path.dirname(__file__), "../../vendored"))
import far
"NET_AT_IMPORT" in os.environ

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        print("a factory's chatter")
        json.load(open("data/settings.json"))
        safetensors.torch.load_file("data/table.safetensors")
        glob.glob("shards/*")
        os.environ["NET_SET"], os.getenv("NET_UNSET"), os.path.expandvars("$NET_EXPANDED")
        try:
            open("optional.json")
        except FileNotFoundError:
            pass
        os.path.exists("flag"), os.path.isfile("adapter.pt"), pathlib.Path("extras").is_dir()
        list(pathlib.Path("patches").glob("*.pt"))
        if not os.path.isdir("outputs"):
            os.makedirs("outputs")
        with tempfile.TemporaryDirectory() as scratch:
            os.path.exists(scratch)
        open("log.txt", "a").write("called")

    def forward(self, x):
        import late
        return x * FACTOR
"""


def write_project(folder):
    files = {
        "code/net.py": FACTORY,
        "code/helper.py": "FACTOR = 2",
        "code/late.py": "",
        "code/unused.py": "",
        "code/vocabulary.model": "",
        "../vendored/far.py": "",
        "data/settings.json": "{}",
        "shards/0": "",
        "flag": "",
        "declared/thing": "",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    safetensors.numpy.save_file({"t": np.zeros(1)}, folder / "data/table.safetensors")
    spec = {
        "target": "cpu",
        "sources": {"net": {"factory": "code/net.py:Net", "depends_on": ["declared"]}},
        "models": {
            "m": {"source": "net", "format": "torchscript", "inputs": {"x": {"dtype": "float32", "shape": [1]}}}
        },
    }
    (folder / "builder.yaml").write_text(yaml.safe_dump(spec))
    return folder / "builder.yaml"


@pytest.fixture(scope="module", autouse=True)
def _variable():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NET_SET", "a-secret-value")
        yield


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    spec = write_project(tmp_path_factory.mktemp("staleness") / "project")
    triton_builder.build(spec, server="none")
    return spec.parents[1]


@pytest.fixture
def project(built, tmp_path):
    """A checkout at another path."""
    return shutil.copytree(built, tmp_path / "elsewhere") / "project"


def is_cached(folder, cache, *overrides):
    return isinstance(cached_entry(folder / "builder.yaml", Cache(cache), *overrides), Entry)


def append_to(path):
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write("\n")


@pytest.mark.parametrize(
    "file",
    [
        "code/net.py",
        "code/helper.py",
        "code/late.py",
        "../vendored/far.py",
        "data/settings.json",
        "data/table.safetensors",
        "code/vocabulary.model",
        "shards/1",
        "optional.json",
        "adapter.pt",
        "extras/0",
        "patches/0.pt",
        "declared/thing",
        "declared/another",
    ],
)
def test_a_change_to(project, cache, file):
    append_to(project / file)
    assert not is_cached(project, cache)


def test_the_removal_of_a_file_that_was_only_asked_about(project, cache):
    (project / "flag").unlink()
    assert not is_cached(project, cache)


@pytest.mark.parametrize("file", ["code/unused.py", "log.txt", "notes.md", "builder.yaml", "data/other.json", "flag"])
def test_no_change_from(project, cache, file):
    append_to(project / file)
    assert is_cached(project, cache)


@pytest.mark.parametrize(
    ("override", "cached"),
    [
        ("models.m.precision=fp16", False),
        ("models.m.tolerance=1e-5", False),
        ("sources.net.args.a=1", False),
        ("seed=1", False),
        ("models.m.instances=2", True),
        ("models.m.batching=false", True),
        ("dims.unused=3", True),
    ],
)
def test_settings(project, cache, override, cached):
    assert is_cached(project, cache, override) == cached


def test_libraries_are_facts_too(project, cache, tmp_path, monkeypatch):
    (tmp_path / "newer/torch").mkdir(parents=True)
    (tmp_path / "newer/torch/version.py").write_text("__version__ = '9'")
    monkeypatch.syspath_prepend(tmp_path / "newer")
    assert not is_cached(project, cache)


def test_an_edit_that_keeps_size_and_mtime_reaches_the_model(project):
    helper = project / "code/helper.py"
    py_compile.compile(helper)
    before = helper.stat()
    helper.write_text("FACTOR = 3")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    report = triton_builder.build(project / "builder.yaml", server="none")
    assert torch.jit.load(report.repository / "m/1/model.pt")(torch.ones(1))[0] == 3


def test_a_file_saved_during_the_build_is_not_taken_for_the_one_built(project, cache):
    (project / "code/late.py").write_text("import os\nos.system('echo FACTOR = 4 > code/helper.py')")
    triton_builder.build(project / "builder.yaml", server="none")
    assert not is_cached(project, cache)


def test_a_remembered_digest_does_not_outlive_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr("triton_builder.system.digests.SETTLED_NS", -(10**9))
    file, digests = tmp_path / "weights", Digests(tmp_path / "memo")
    file.write_text("old")
    before, old = file.stat(), digests.file(file)
    digests.save()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_text("new")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Digests(tmp_path / "memo").file(file) != old


def test_a_hub_revision_is_asked_for_and_offline_the_downloaded_one_counts(tmp_path, monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "org/net", "sha": "2" * 40}).encode())

    def commit():
        return MachineState(tmp_path, [], Digests(tmp_path / "memo")).value("hub:models/org/net@main")

    (tmp_path / "models--org--net/refs").mkdir(parents=True)
    (tmp_path / "models--org--net/refs/main").write_text("1" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        threading.Thread(target=hub.handle_request, daemon=True).start()
        assert commit() == "2" * 40
    with pytest.raises(MachineError, match="--offline"):
        commit()
    with offline_if(True):
        assert commit() == "1" * 40


def test_a_project_inside_both_caches(tmp_path, monkeypatch):
    for variable in ("HF_HOME", "TRITON_BUILDER_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path))
    project = write_project(tmp_path / "downloads/models--org--net").parent
    triton_builder.build(project / "builder.yaml", server="none")
    assert is_cached(project, tmp_path)
    for file in ("code/helper.py", "data/settings.json", "adapter.pt"):
        other = shutil.copytree(project, tmp_path / "downloads" / file.replace("/", "-"))
        assert is_cached(other, tmp_path)
        append_to(other / file)
        assert not is_cached(other, tmp_path)
    prune(Cache(tmp_path), older_than_days=0)
    assert (project / "code/net.py").exists()


@pytest.mark.parametrize("name", ["NET_SET", "NET_UNSET", "NET_EXPANDED", "NET_AT_IMPORT"])
def test_a_variable_that_the_code_read(project, cache, monkeypatch, name):
    monkeypatch.setenv("NET_NEVER_READ", "1")
    assert is_cached(project, cache)
    monkeypatch.setenv(name, "another")
    assert not is_cached(project, cache)


def test_no_value_of_a_variable_is_stored(built, cache):
    stored = b"".join(file.read_bytes() for file in cache.glob("models/*/*/*.json"))
    assert (b"variable:NET_SET" in stored, b"a-secret-value" in stored) == (True, False)
