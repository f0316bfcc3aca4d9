import contextlib
import gc
import os
import re
import shutil
import sys
import uuid

import pytest

import triton_builder
from helpers import CODEC_MODELS, MASKED_INPUTS, write_spec
from triton_builder.serving.client import Endpoint, GrpcClient
from triton_builder.serving.launchers import embedded_install
from triton_builder.system.cache.facts import installed_folders
from triton_builder.system.cache.store import cache_folder


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the GPU tests on the CPU, as far as they can")


def pytest_configure(config):
    if not re.search(r"(?<!not )\bgpu\b", config.option.markexpr):  # the others expect the target `auto` to be the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # what the imports have made all stays, and each full collection would go through it again


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """An empty cache, except that the embedded server is not downloaded again."""
    servers = cache_folder() / "server"
    servers.mkdir(parents=True, exist_ok=True)
    folder = tmp_path_factory.mktemp("cache")
    (folder / "server").symlink_to(servers)
    os.environ["TRITON_BUILDER_CACHE"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def embedded(cache):
    embedded_install.install(cache)


@pytest.fixture(autouse=True)
def _restore_import_path():
    """What a library has added stays: ONNX Runtime does so once, and imports from there later."""
    before = list(sys.path)
    yield
    sys.path[:] = before + [
        entry for entry in sys.path if entry not in before and entry.startswith(installed_folders())
    ]


@pytest.fixture(scope="session")
def codec(tmp_path_factory):
    """All three formats and an ensemble, built and validated once, in a folder with an awkward name."""
    folder = tmp_path_factory.mktemp("codec") / "é $(touch ran) [x]"
    models = CODEC_MODELS | {
        "half": CODEC_MODELS["encoder"] | {"format": "onnx", "precision": "fp16", "version": 3, "instances": 2},
    }
    spec = write_spec(folder, "Codec", models, ensembles={"roundtrip": ["decoder", "encoder"]})
    return spec, triton_builder.build(spec, server="embedded")


@pytest.fixture(scope="session")
def _masked(tmp_path_factory):
    model = {"format": "onnx", "inputs": MASKED_INPUTS, "outputs": ["y", "mean", "count"]}
    spec = write_spec(tmp_path_factory.mktemp("masked"), "Masked", {"m": model})
    triton_builder.build(spec, server="none")
    return spec


@pytest.fixture
def spec(_masked, tmp_path):
    """A private copy of a built project with one ONNX model, `m`. The cache holds it."""
    return shutil.copytree(_masked.parent, tmp_path / "project") / "builder.yaml"


@pytest.fixture
def repository(spec):
    return spec.parent / "model_repository"


@pytest.fixture(scope="module")
def server(built):
    """Serves the report that a module's own fixture `built` gives."""
    with triton_builder.serve(built.repository, server="embedded") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with contextlib.closing(GrpcClient(Endpoint(server.grpc_url, 60))) as connected:
        yield connected


@pytest.fixture(scope="module")
def sdk(server):
    import openai

    return openai.OpenAI(base_url=f"http://{server.api_url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="session")
def _s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(_s3_server, monkeypatch, tmp_path):
    """An empty bucket on loopback, which AWS's variables lead to."""
    import boto3

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "ENDPOINT_URL": _s3_server,
        "ACCESS_KEY_ID": "testing",
        "SECRET_ACCESS_KEY": "a-secret",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": str(tmp_path / "aws-config"),
        "SHARED_CREDENTIALS_FILE": str(tmp_path / "aws-credentials"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return boto3.Session().resource("s3").create_bucket(Bucket=f"models-{uuid.uuid4().hex}")
