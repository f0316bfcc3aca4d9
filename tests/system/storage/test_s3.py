"""Against moto's server, on loopback."""

import functools
import http.server
import json
import os
import random
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
import urllib3
from boto3.s3.transfer import TransferConfig

import helpers
import triton_builder
import zoo
from helpers import prefixed, statuses, write_spec
from triton_builder import InputError, MachineError

CONTENT = random.Random(0).randbytes(3 * 2**20)


class Relay(http.server.ThreadingHTTPServer):
    """Passes requests on to S3, notes them, and lets a test tamper with the bodies of downloads."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Forward)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.ranges, self.identities, self.tamper = [], set(), lambda body: body


class Forward(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        answer = urllib3.request(self.command, self.server.upstream + self.path, headers=dict(self.headers))
        self.server.identities.add(self.headers.get("Authorization", "=").split("=")[1].partition("/")[0])
        self.send_response(answer.status)
        for name, value in answer.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if "Range" in self.headers:
            self.server.ranges.append(self.headers["Range"])
        self.wfile.write(self.server.tamper(answer.data) if "Range" in self.headers else answer.data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def relay(bucket):
    with Relay(os.environ["AWS_ENDPOINT_URL"]) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def locate(bucket, relay, tmp_path):
    bucket.put_object(Key="run/w.pt", Body=CONTENT)
    place = f"s3://{bucket.name}/run/w.pt"
    return functools.partial(helpers.locate, place, tmp_path, cache=tmp_path / "cache", endpoint=relay.url)


def test_one_download_until_the_object_changes_or_a_refresh(locate, bucket, relay, tmp_path):
    assert locate().path.read_bytes() == locate().path.read_bytes() == CONTENT
    assert len(relay.ranges) == 1
    locate("refresh")
    assert len(relay.ranges) == 2
    bucket.put_object(Key="run/w.pt", Body=CONTENT[::-1])
    assert locate().path.read_bytes() == CONTENT[::-1]
    assert len(list(tmp_path.glob("cache/downloads/*/*.object"))) == 1


def test_a_copy_that_was_damaged_on_disk_is_replaced(locate):
    locate().path.write_bytes(CONTENT[::-1])
    with pytest.raises(MachineError, match="no whole copy"):
        locate("offline")
    assert locate().path.read_bytes() == CONTENT


def test_a_broken_download_resumes_in_the_next_build(locate, relay):
    relay.tamper = lambda body: body[: 2**20] if len(relay.ranges) == 1 else b""
    with pytest.raises(MachineError, match="resumes"):
        locate()
    relay.tamper = lambda body: body
    assert locate().path.read_bytes() == CONTENT
    assert relay.ranges[-1] == f"bytes={2**20}-"


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_download_is_verified(locate, bucket, relay, tmp_path, in_parts):
    (tmp_path / "large").write_bytes(CONTENT * 2)
    parts = TransferConfig(multipart_threshold=1 if in_parts else 2**30, multipart_chunksize=5 * 2**20)
    bucket.upload_file(tmp_path / "large", "run/w.pt", Config=parts)
    assert ("-" in bucket.Object("run/w.pt").e_tag) == in_parts
    relay.tamper = lambda body: body[:-1] + bytes([body[-1] ^ 1])
    with pytest.raises(MachineError, match="arrived damaged"):
        locate()
    relay.tamper = lambda body: body
    assert locate().path.read_bytes() == CONTENT * 2


def test_the_last_download_counts_only_offline(locate, relay):
    with pytest.raises(MachineError, match="has not been downloaded"):
        locate("offline")
    assert not relay.identities
    first = locate()
    relay.shutdown()
    relay.server_close()
    assert locate("offline") == first
    with pytest.raises(MachineError, match=r"(?s)gives no answer.*--offline"):
        locate()


def test_a_deleted_object_is_not_taken_from_the_cache(locate, bucket):
    locate()
    bucket.Object("run/w.pt").delete()
    bucket.put_object(Key="run/w2.pt", Body=b"")
    with pytest.raises(InputError, match=r"run/w.pt does not exist; did you mean 'w2.pt'"):
        locate()


INI = "[{}]\naws_access_key_id = chosen\naws_secret_access_key = b-secret\n"


@pytest.mark.parametrize(
    ("file", "text", "settings", "identity"),
    [
        ("aws-credentials", INI.format("team"), {"profile": "team"}, "chosen"),
        ("own.ini", INI.format("default"), {"credentials": "own.ini"}, "chosen"),
        ("own.ini", INI.format("team"), {"credentials": "own.ini", "profile": "team"}, "chosen"),
        (
            "a.json",
            '{"aws_access_key_id": "chosen", "aws_secret_access_key": "x"}',
            {"credentials": "a.json"},
            "chosen",
        ),
        ("unused", "", {"anonymous": True}, ""),
    ],
)
def test_the_specs_credentials_outrank_the_environments(
    locate, bucket, relay, tmp_path, file, text, settings, identity
):
    bucket.Object("run/w.pt").Acl().put(ACL="public-read")
    (tmp_path / file).write_text(text)
    locate(**settings)
    assert relay.identities == {identity}


@pytest.mark.parametrize("text", ['{"aws_secret_access_key": "b-secret"', '{"key": "b-secret"}', "b-secret"])
def test_bad_credentials_are_not_quoted(locate, tmp_path, text):
    (tmp_path / "own").write_text(text)
    with pytest.raises(InputError, match="credentials") as caught:
        locate(credentials="own")
    assert "b-secret" not in str(caught.value)


def test_a_build_from_a_runs_folder(bucket, relay, tmp_path):
    def upload(iteration):
        state = prefixed("net.", zoo.Plain()) | prefixed("net_ema.", ema := zoo.Plain())
        for part in ("model", "optim"):
            dcp.save(state, checkpoint_id=tmp_path / iteration / part, no_dist=True)
            for file in (tmp_path / iteration / part).iterdir():
                bucket.upload_file(file, f"run/{iteration}/{part}/{file.name}")
        bucket.put_object(Key="run/latest_checkpoint.txt", Body=iteration.encode())
        return ema

    def build(**options):
        source = {"factory": "model.py:Plain", "checkpoint": f"s3://{bucket.name}/run/", "s3": {"endpoint": relay.url}}
        return triton_builder.build(spec, f"sources.Plain={json.dumps(source)}", server="none", **options)

    spec, x = write_spec(tmp_path / "project"), torch.randn(1, 4, 8)
    upload("iter_1")
    build()
    assert len(relay.ranges) == 3  # the pointer, the metadata and one shard: nothing of the optimizer
    ema = upload("iter_2")
    assert statuses(build(offline=True)) == {"m": "unchanged"}
    model = build().repository / "m"
    assert torch.allclose(torch.jit.load(model / "1/model.pt")(x), ema(x))
    manifest = (model / "manifest.json").read_text()
    (weights,) = json.loads(manifest)["weights"]
    assert (weights["checkpoint"], weights["kind"]) == (f"s3://{bucket.name}/run/iter_2/model", "ema")
    assert "secret" not in manifest
    assert "127.0.0.1" not in manifest
