"""--server docker."""

import json
import signal
import subprocess

import psutil
import pytest

import triton_builder
from containers.services import COMPOSE, composed
from helpers import COMMAND, ROOT, contents, run, running, statuses, wait_for
from triton_builder import CheckError, MachineError
from triton_builder.core.releases import find_release
from triton_builder.serving.launchers.choice import choose_launcher
from triton_builder.serving.launchers.container import InContainer
from triton_builder.serving.repository.manifest_file import read_manifest

pytestmark = pytest.mark.containers


def test_a_build_is_validated_in_the_container_once_per_image(spec, triton_image, derive):
    report = triton_builder.build(spec, server="docker", image=triton_image)
    assert {(model.level, model.served.server, model.served.image) for model in report.models} == {
        ("served", "docker", triton_image)
    }
    assert report.models[0].served.largest_merged_batch > 1
    assert set(statuses(triton_builder.build(spec, image=triton_image)).values()) == {"unchanged"}
    other = derive("own-entry-point", triton_image, 'ENTRYPOINT ["/opt/tritonserver/bin/tritonserver"]')
    assert set(statuses(triton_builder.build(spec, image=other)).values()) == {"cached"}


def test_a_broken_model_fails_with_the_logs_cause(spec, repository, triton_image):
    before = contents(repository)
    done = run("build", spec, "models.encoder.config.parameters.INFERENCE_MODE=maybe", "--image", triton_image)
    assert done.returncode == 1
    assert "failed to load 'encoder'" in done.stderr
    assert "INFERENCE_MODE is 'maybe'" in done.stderr
    assert contents(repository) == before


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_serve_is_confined_and_its_container_goes_on_any_exit(engine, repository, triton_image, number, status):
    command = [*COMMAND, "serve", repository, "--image", triton_image, "--http-port=0", "--grpc-port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as serve:
        try:
            urls = json.loads(serve.stdout.readline())
            (container,) = engine.api.containers()
            details = engine.api.inspect_container(container)
            watchdogs = psutil.Process(serve.pid).children()
        finally:
            serve.send_signal(number)
    assert serve.returncode == status
    bindings = [binding for port in details["HostConfig"]["PortBindings"].values() for binding in port or ()]
    assert {f"{port['HostIp']}:{port['HostPort']}" for port in bindings} == {
        urls["http_url"],
        urls["grpc_url"],
        urls["metrics_url"],
    }
    assert urls["http_url"].startswith("127.0.0.1:")
    assert [(mount["Destination"], mount["RW"]) for mount in details["Mounts"]] == [("/repository", False)]
    assert details["HostConfig"]["ShmSize"] == pytest.approx(2**30, rel=1e-3)
    wait_for(lambda: not running(watchdogs))
    assert not engine.api.containers(all=True)


def test_an_engine_that_shares_neither_disk_nor_network_with_the_client(repository, triton_image, tmp_path):
    """As in a CI job beside the daemon: the files are in a private mount, and loopback is a private one."""
    script = 'ip link set lo up && mount -t tmpfs none "$1" && cp -r "$2" "$1/models" && shift 2 && exec "$@"'
    private = tmp_path / "private"
    private.mkdir()
    validate = [*COMMAND, "validate", private / "models", "--image", triton_image, "--json"]
    output = subprocess.check_output(
        ["unshare", "--mount", "--net", "sh", "-c", script, "sh", private, repository, *validate]
    )
    assert [model["served"]["protocols"] for model in json.loads(output)["models"]] == [["grpc", "http"]] * 3
    assert not list(private.iterdir())


def test_an_image_that_the_registry_lacks(repository, registry):
    with pytest.raises(MachineError, match=f"could not pull {registry.address}/absent:1"):
        triton_builder.validate(repository, image=f"{registry.address}/absent:1")


def test_an_image_without_triton(repository, python_image):
    with pytest.raises((MachineError, CheckError), match="tritonserver"):
        triton_builder.validate(repository, image=python_image)


def test_auto_takes_the_engine_only_if_no_pull_is_needed_or_the_target_is_a_gpu(engine, triton_image, cache):
    release = find_release("25.10")

    def chosen(gpus):
        return choose_launcher("auto", cache, release, image=None, gpus=gpus).kind

    assert (chosen(gpus=False), chosen(gpus=True)) == ("embedded", "docker")
    engine.api.tag(triton_image, *release.server_image.split(":"))
    assert chosen(gpus=False) == "docker"
    engine.api.remove_image(release.server_image)


def test_versions_that_the_image_reports_are_compared_before_launch(engine, repository, triton_image, derive, caplog):
    old = derive("old", triton_image, "ENV TRT_VERSION=10.3.0.26 PYTORCH_VERSION=2.5.0a0")
    launcher = InContainer(engine, old, gpus=False)
    launcher.require_can_serve({"encoder": read_manifest(repository / "encoder")})
    assert "torch 2.5.0a0 in localhost/old:test may not load it. Build with --in-container" in caplog.text
    as_plan = read_manifest(repository / "decoder").model_copy(update={"platform": "tensorrt_plan"})
    with pytest.raises(MachineError, match=r"decoder cannot load: .* has TensorRT 10.3.0.26"):
        launcher.require_can_serve({"decoder": as_plan})


def test_a_gpu_that_the_engine_cannot_give(engine, triton_image, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(MachineError) as caught:
        InContainer(engine, triton_image, gpus=True).require_can_serve({})
    assert "NVIDIA Container Toolkit" in caught.value.fix


def test_the_compose_file_serves_the_repository(repository, triton_image):
    with_gpus = subprocess.check_output([*COMPOSE, "--file", ROOT / "docker/compose.gpu.yaml", "config"], text=True)
    assert "driver: nvidia" in with_gpus
    with composed(triton_image, repository) as ports:
        assert run("validate", repository, "--url", f"127.0.0.1:{ports['GRPC_PORT']}").returncode == 0
