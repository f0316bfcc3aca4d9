"""The tests here run on Docker Engine and on Podman. Nothing is pulled: Debian stands in for each base."""

import shutil

import pytest

import triton_builder
from containers import services
from helpers import CODEC_MODELS, write_spec
from triton_builder.system.containers.engine import connect
from triton_builder.system.containers.images import build_image
from triton_builder.system.containers.recipes import slim_image

PYTHON = "localhost/python-base:latest"


@pytest.fixture(scope="session")
def registry():
    with services.registry() as running:
        yield running


@pytest.fixture(scope="session", params=services.ENGINES)
def engine(request, registry):
    with getattr(services, request.param)(registry.address) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", url)
        patch.setenv("DOCKER_CONFIG", str(registry.docker_config))
        yield connect()


@pytest.fixture(autouse=True)
def _nothing_is_left(engine):
    yield
    assert engine.api.containers(all=True) == []
    assert not engine.api.volumes()["Volumes"]
    assert not [tag for image in engine.api.images() for tag in image["RepoTags"] or () if "candidate" in tag]


@pytest.fixture(scope="session")
def python_image(engine):
    engine.api.import_image_from_file(
        str(services.python_base()),
        repository=PYTHON.partition(":")[0],
        tag="latest",
        changes=["ENV PATH=/usr/local/bin:/usr/bin:/bin"],
    )
    return PYTHON


@pytest.fixture(scope="session")
def derive(engine):
    def derive(name, base, *instructions):
        build_image(
            engine, f"localhost/{name}:test", {"Dockerfile": "\n".join([f"FROM {base}", *instructions]).encode()}, {}
        )
        return f"localhost/{name}:test"

    return derive


@pytest.fixture(scope="session")
def triton_image(engine, python_image):
    """The slim image, which is also the stand-in for NVIDIA's Triton image, and by its torch for the PyTorch one."""
    import onnxruntime
    import torch

    versions = {module.__name__: ".".join(module.__version__.split(".")[:2]) for module in (torch, onnxruntime)}
    return slim_image(engine, python_image, **versions)


@pytest.fixture(scope="session")
def _checked_codec(tmp_path_factory):
    spec = write_spec(
        tmp_path_factory.mktemp("codec"), "Codec", CODEC_MODELS, ensembles={"both": ["encoder", "decoder"]}
    )
    triton_builder.build(spec, server="none")
    return spec


@pytest.fixture
def spec(_checked_codec, tmp_path):
    """A TorchScript encoder, a plan's stand-in as the decoder, and their ensemble: checked, and not yet served."""
    return shutil.copytree(_checked_codec.parent, tmp_path / "é project") / "builder.yaml"
