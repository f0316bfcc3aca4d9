"""The real Hub client, against a small stand-in for the Hub on loopback."""

import hashlib
import http.server
import json
import re
import threading

import pytest
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

import triton_builder
from helpers import locate, statuses, write_spec
from triton_builder import InputError, MachineError
from triton_builder.serving.repository.manifest_file import read_manifest

OLD, NEW = "1" * 40, "2" * 40


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answer)
        self.revisions = {"main": OLD, "v2": NEW, OLD: OLD, NEW: NEW}
        self.files = {
            OLD: {"model.safetensors": b"old", "pytorch_model.bin": b"unused"},
            NEW: {"model.safetensors": b"new", "vae/diffusion_pytorch_model.safetensors": b"vae"},
        }
        self.downloads, self.tamper = [], lambda body: body


class Answer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        found = re.match(r"(?:/api/models)?/org/net/(?:revision|resolve)/(\w+)/?([^?]*)", self.path)
        commit = found and self.server.revisions.get(found[1])
        if not commit:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound" if found else "RepoNotFound"})
        files = self.server.files[commit]
        if not found[2]:
            listing = {"id": "org/net", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(listing).encode(), {})
        self.server.downloads += [found[2]] if self.command == "GET" else []
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[found[2]]).hexdigest()}
        return self.answer(200, self.server.tamper(files[found[2]]), headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_revisions_and_paths(hub):
    assert locate("hf://org/net").path.read_bytes() == b"old"
    assert locate(f"hf://org/net@{NEW}/model.safetensors").path.read_bytes() == b"new"
    located = locate("hf://org/net@v2/vae")
    assert located.origin == f"hf://org/net@{NEW}/vae/diffusion_pytorch_model.safetensors"
    assert (located.path.read_bytes(), located.hub) == (b"vae", {"org/net": NEW})
    assert "pytorch_model.bin" not in hub.downloads


def test_one_download_until_the_branch_moves_or_a_refresh(hub):
    assert locate("hf://org/net") == locate("hf://org/net")
    assert len(hub.downloads) == 1
    locate("hf://org/net", freshness="refresh")
    assert len(hub.downloads) == 2
    hub.revisions["main"] = NEW
    assert locate("hf://org/net", freshness="offline").path.read_bytes() == b"old"
    assert locate("hf://org/net").path.read_bytes() == b"new"


def test_damage_is_noticed_on_arrival_and_repaired_later(hub):
    hub.tamper = bytes.upper
    with pytest.raises(MachineError, match="arrived damaged"):
        locate("hf://org/net")
    hub.tamper = bytes
    assert locate("hf://org/net").path.read_bytes() == b"old"


def test_a_file_in_the_shared_store_of_xet_downloads_is_whole_until_it_is_damaged(hub, tmp_path):
    file = locate("hf://org/net").path
    assert publish_blob_to_shared_store(
        blob_path=str(file.resolve()), xet_hash="f" * 64, cache_dir=tmp_path / "hub", expected_size=3
    )
    for freshness in ("check", "offline"):
        assert locate("hf://org/net", freshness=freshness).path.read_bytes() == b"old"
    assert len(hub.downloads) == 1
    file.chmod(0o644)
    file.write_bytes(b"bad")
    with pytest.raises(MachineError, match="is damaged"):
        locate("hf://org/net", freshness="offline")
    assert locate("hf://org/net").path.read_bytes() == b"old"


FACTORY = """
import huggingface_hub, torch

class Net(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.first = open(huggingface_hub.hf_hub_download("org/net", "model.safetensors", **options), "rb").read()[0]

    def forward(self, x):
        return x * self.first
"""


@pytest.mark.parametrize("args", [{}, {"cache_dir": "own"}])
def test_a_factory_that_follows_a_branch_is_rebuilt_when_it_moves(hub, tmp_path, args):
    spec = write_spec(
        tmp_path / "project", models={"m": {}}, sources={"Plain": {"factory": "net.py:Net", "args": args}}
    )
    (spec.parent / "net.py").write_text(FACTORY)
    for commit, status in ((OLD, "built"), (OLD, "unchanged"), (NEW, "built")):
        hub.revisions["main"] = commit
        report = triton_builder.build(spec, server="none")
        assert statuses(report) == {"m": status}
    assert read_manifest(report.repository / "m").weights[0].hub == {"org/net": NEW}


def test_without_the_hub_a_download_counts_only_offline_or_pinned(hub):
    first = locate("hf://org/net")
    hub.shutdown()
    hub.server_close()
    with pytest.raises(MachineError, match=r"(?s)gives no answer.*--offline"):
        locate("hf://org/net")
    assert locate("hf://org/net", freshness="offline") == first
    assert locate(f"hf://org/net@{OLD}") == first
    with pytest.raises(MachineError, match="has not been downloaded"):
        locate("hf://org/net@v2", freshness="offline")


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("hf://org/other", "does not have org/other"),
        ("hf://org/net@v3", "no revision 'v3'"),
        ("hf://org/net/model.safetensor", "did you mean 'model.safetensors'"),
        ("hf://net", "not a place on the Hub"),
        ("gs://bucket/key", "gs:// is not supported"),
    ],
)
def test_wrong_places(hub, url, said):
    with pytest.raises(InputError, match=said):
        locate(url)
