"""triton-builder image, against a registry on loopback that wants a password."""

import io
import json
import logging
import os
import re
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import requests
import torch

import triton_builder
from containers.services import PASSWORD, composed, on_one_engine
from helpers import COMMAND, run, running, wait_for, write_spec
from tiny_transformers import save_sentence_encoder
from triton_builder import CheckError
from triton_builder.serving.launchers.container import FinishedImage
from triton_builder.serving.replay import replay_on_launched
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.serving.repository.publish import Repository
from triton_builder.system.containers.images import find_image
from triton_builder.system.digests import digest_file

pytestmark = pytest.mark.containers


@pytest.fixture
def name(request):
    return re.sub(r"[^a-z]+", "-", request.node.name).strip("-")


def test_an_image_is_pushed_removed_pulled_and_answers(engine, registry, repository, python_image, name, caplog):
    tag = f"{registry.address}/{name}:1"
    (repository / "encoder/notes.txt").write_text("mine")
    done = run("image", repository, "--tag", tag, "--base", python_image, "--push", "--label", 'note=a "b" $c', "-v")
    assert done.returncode == 0, done.stderr
    manifest = registry.get(f"{name}/manifests/1")
    assert f"pushed with digest {manifest.headers['Docker-Content-Digest']}" in done.stdout
    assert "left out: encoder/notes.txt" in done.stdout
    assert done.stderr.index("replaying") < done.stderr.index("pushing")

    blob = registry.get(f"{name}/blobs/{manifest.json()['config']['digest']}").data.decode()
    assert PASSWORD not in done.stdout + done.stderr + blob
    config = json.loads(blob)["config"]
    assert (config["User"], config["Healthcheck"]["Test"][0]) == ("1000:1000", "CMD")
    assert (config["Labels"]["org.opencontainers.image.version"], config["Labels"]["note"]) == ("1", 'a "b" $c')
    assert json.loads(config["Labels"]["triton-builder.model.decoder"])["format"] == "tensorrt"

    def files_in(layer):
        with tarfile.open(fileobj=io.BytesIO(registry.get(f"{name}/blobs/{layer}").data)) as archive:
            return {member.name for member in archive if member.isfile() and ".wh." not in member.name}

    assert [files_in(layer) for layer in registry.layers(name, 1)[-3:]] == [
        {
            f"models/decoder/{file}"
            for file in ("1/model.onnx", "config.pbtxt", "warmup/gain.0.bin", "warmup/latent.0.bin")
        },
        {f"models/encoder/{file}" for file in ("1/model.pt", "config.pbtxt", "warmup/signal.0.bin")},
        {"models/both/config.pbtxt"},
    ]

    engine.api.remove_image(find_image(engine, tag)["Id"], force=True)
    assert find_image(engine, tag) is None
    manifests = {model: read_manifest(repository / model) for model in ("encoder", "decoder", "both")}
    with caplog.at_level(logging.INFO, "triton_builder"):
        results = replay_on_launched(FinishedImage(engine, tag, gpus=False), repository, manifests, 120)
    assert f"pulling {tag}" in caplog.text
    assert results.keys() == manifests.keys()


def test_a_change_to_one_model_pushes_one_new_layer(engine, registry, spec, repository, triton_image, name):
    def publish(version):
        tag = f"{registry.address}/{name}:{version}"
        report = triton_builder.image(repository, tag, push=True, runtime="triton", base=triton_image)
        engine.api.remove_image(report.image_id, force=True)  # so that no build cache can be what keeps a layer
        return registry.layers(name, version)

    first = publish(1)
    triton_builder.build(spec, ["models.decoder.precision=fp16"], server="none")
    for path in repository.rglob("*"):
        os.utime(path, (1e9, 1e9))
    second = publish(2)
    # The decoder's layer is the first of the three, so the two after it were made anew too.
    assert [old == new for old, new in zip(first, second, strict=True)] == [True] * (len(first) - 3) + [
        False,
        True,
        True,
    ]


def test_an_image_that_fails_validation_is_neither_named_nor_pushed(engine, registry, repository, triton_image, name):
    model, manifest = repository / "encoder/1/model.pt", read_manifest(repository / "encoder")
    model.write_bytes(model.read_bytes()[:1000])
    manifest.model_copy(update={"files": manifest.files | {"1/model.pt": digest_file(model)}}).write(
        repository / "encoder"
    )
    tag = f"{registry.address}/{name}:1"
    with pytest.raises(CheckError, match=r"failed to load 'encoder'.*PytorchStreamReader"):
        triton_builder.image(repository, tag, push=True, runtime="triton", base=triton_image)
    assert find_image(engine, tag) is None
    assert registry.get(f"{name}/manifests/1").status == 404


def test_a_refused_push_is_a_failure(registry, repository, triton_image, name, tmp_path):
    tag = f"{registry.address}/{name}:1"
    options = ["--tag", tag, "--runtime=triton", "--base", triton_image, "--push"]
    done = run("image", repository, *options, DOCKER_CONFIG=str(tmp_path), HOME=str(tmp_path))
    assert done.returncode == 3
    assert re.search(rf"could not push {tag}: .*(authentication required|no basic auth)", done.stderr)
    assert "docker login" in done.stderr
    assert registry.get(f"{name}/manifests/1").status == 404


def test_a_short_tag_leaves_a_longer_name_that_ends_alike_alone(engine, registry, repository, triton_image, name):
    engine.api.tag(triton_image, f"{registry.address}/{name}", "1")
    report = triton_builder.image(repository, f"{name}:1", runtime="triton", base=triton_image)
    assert find_image(engine, f"docker.io/library/{name}:1")["Id"] == report.image_id
    assert find_image(engine, f"{registry.address}/{name}:1")["Id"] == find_image(engine, triton_image)["Id"]


def test_an_unproven_image_does_not_outlive_a_killed_command(engine, repository, triton_image, name):
    command = [*COMMAND, "image", repository, "--tag", name, "--runtime=triton", "--base", triton_image]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("replaying" in line for line in process.stderr)
        watchdogs = psutil.Process(process.pid).children()
        process.kill()
    wait_for(lambda: not running(watchdogs))  # Podman cannot list images while one is being removed
    assert not engine.api.containers(all=True)
    assert not [image for image in engine.api.images() if "candidate" in str(image["RepoTags"])]


PUNYCODE = """
import idna
import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        names = (request.inputs()[0].as_numpy()[0].decode() for request in requests)
        encoded = (np.array([idna.encode(name)], object) for name in names)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("ascii", array)]) for array in encoded]
"""


@on_one_engine
def test_a_python_model_gets_its_packages_and_numpy_1(engine, triton_image, tmp_path, name):
    inputs = {"host": {"dtype": "string", "shape": [1], "values": ["bücher.example"]}}
    model = {"format": "python", "code": "m.py", "inputs": inputs, "outputs": {"ascii": {"dtype": "string"}}}
    (tmp_path / "m.py").write_text(PUNYCODE)
    (tmp_path / "builder.yaml").write_text(json.dumps({"models": {"m": model | {"requirements": ["idna"]}}}))
    built = triton_builder.build(tmp_path / "builder.yaml", image=triton_image, target="cpu")
    report = triton_builder.image(built.repository, f"localhost/{name}:1", runtime="triton", base=triton_image)
    assert [model.served.server for model in (*built.models, *report.models)] == ["docker", "docker"]
    assert "NVIDIA_TF32_OVERRIDE=0" in engine.api.inspect_image(report.image_id)["Config"]["Env"]


@on_one_engine
def test_an_aoti_package_is_served_by_the_slim_image(engine, triton_image, tmp_path, name):
    spec = write_spec(tmp_path, models={"m": {"format": "aoti"}})
    built = triton_builder.build(spec, image=triton_image)
    report = triton_builder.image(built.repository, f"localhost/{name}:1", runtime="triton", base=triton_image)
    assert [(model.name, model.served.server) for model in (*built.models, *report.models)] == [("m", "docker")] * 2


@on_one_engine
def test_an_image_answers_openais_client_and_finishes_its_requests_at_a_stop(engine, triton_image, tmp_path, name):
    model, tokenizer = save_sentence_encoder(tmp_path / "net")
    built = triton_builder.build(
        triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml").spec, target="cpu", server="none"
    )
    report = triton_builder.image(built.repository, f"localhost/{name}:1", runtime="triton", base=triton_image)
    manifests = Repository(built.repository).manifests()
    texts = ["a sentence " * 10] * 2048
    with (
        FinishedImage(engine, report.image_id, gpus=False).launch(built.repository, manifests, timeout=300) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        sdk = openai.OpenAI(base_url=f"http://{server.api_url}/v1", api_key="unused", max_retries=0)
        answer = pool.submit(sdk.embeddings.create, model="embed", input=texts)
        wait_for(
            lambda: 'way{model="embed"} 1' in requests.get(f"http://{server.metrics_url}/metrics").text or answer.done()
        )
        (container,) = engine.api.containers()
        engine.api.stop(container["Id"], timeout=75)
        ending = server.processes[0].ending()
        engine.api.start(container["Id"])  # with the drain file of its last stop
        wait_for(lambda: run("validate", built.repository, "--url", server.grpc_url).returncode == 0)
    expected = torch.nn.functional.normalize(model(**tokenizer(texts[0], return_tensors="pt"))[0].mean(1))
    assert torch.allclose(torch.tensor([one.embedding for one in answer.result().data]), expected, atol=1e-5)
    assert ending == "exited with status 0"

    with composed(report.image_id, built.repository) as ports:
        sdk = sdk.with_options(base_url=f"http://127.0.0.1:{ports['API_PORT']}/v1")
        assert torch.allclose(
            torch.tensor(sdk.embeddings.create(model="embed", input=texts[0]).data[0].embedding), expected, atol=1e-5
        )
