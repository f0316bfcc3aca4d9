"""The objects are checked, strictly, against Kubernetes' published schemas."""

import json
import shutil

import kubernetes_validate
import pytest
import yaml

import triton_builder
from helpers import run
from triton_builder import InputError
from triton_builder.core.evidence import Plan
from triton_builder.core.gpu import Gpu
from triton_builder.release.manifests import as_yaml
from triton_builder.serving.repository.manifest_file import read_manifest

IMAGE = "registry.example.com:5000/team/speech_models:1@sha256:" + "ab" * 32
MAJOR, MINOR = "nvidia.com/gpu.compute.major", "nvidia.com/gpu.compute.minor"


def valid(document):
    for version in ("1.28", "1.36"):
        kubernetes_validate.validate(document, version, strict=True)
    return document


def pod_of(repository, kind, **options):
    """KServe's predictor is a pod's spec with a few keys of its own."""
    first, *others = triton_builder.manifests(repository, IMAGE, kind=kind, **options)
    for other in others:
        valid(other)
    if kind == "deployment":
        return valid(first)["spec"]["template"]["spec"]
    pod = {key: value for key, value in first["spec"]["predictor"].items() if key != "minReplicas"}
    return valid({"apiVersion": "v1", "kind": "Pod", "metadata": first["metadata"], "spec": pod})["spec"]


def as_plans(repository, name, *capabilities, **settings):
    common = {"file": "model.plan", "library": "tensorrt", "library_version": "11", "level": "checked", "profiles": []}
    plans = [Plan(gpu=Gpu(name="a card", compute_capability=one), **common, **settings) for one in capabilities]
    changes = {"platform": "tensorrt_plan", "plans": plans, "needs_gpu": True, "target": "gpu", "name": name}
    if name != "m":
        shutil.copytree(repository / "m", repository / name)
    read_manifest(repository / "m").model_copy(update=changes).write(repository / name)


def test_the_command(repository, tmp_path):
    text = run("manifests", repository, "--image", IMAGE, "--namespace", "no", "--replicas", "3").stdout
    deployment, service = map(valid, yaml.safe_load_all(text))
    assert (deployment["metadata"]["name"], deployment["metadata"]["namespace"]) == ("speech-models", "no")
    assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
    assert (deployment["spec"]["replicas"], "&id" in text) == (3, False)
    listed = json.loads(run("manifests", repository, "--image", IMAGE, "--kind=kserve", "--json").stdout)
    assert [item["kind"] for item in listed["items"]] == ["InferenceService"]


@pytest.mark.parametrize("word", ["y", "n", "1e3", "0o17", "089"])
def test_a_name_that_kubernetes_would_read_as_another_type_is_quoted(repository, word):
    assert f"namespace: '{word}'" in as_yaml(triton_builder.manifests(repository, IMAGE, namespace=word))


def test_a_task_gets_the_api_its_key_and_time_to_stop(repository):
    as_plans(repository, "m", "8.9", version_compatible=True)
    read_manifest(repository / "m").model_copy(update={"task": "embed"}).write(repository / "m")
    pod, service = pod_of(repository, "deployment"), triton_builder.manifests(repository, IMAGE)[1]
    (container,) = pod["containers"]
    assert container["args"][:3] == ["python3", "/opt/triton-builder-api/api/with_triton.py", "tritonserver"]
    assert {"name": "api", "containerPort": 9000} in container["ports"]
    assert {"name": "api", "port": 9000, "targetPort": "api"} in service["spec"]["ports"]
    assert container["env"][-1]["valueFrom"]["secretKeyRef"]["name"] == "speech-models-api"
    assert pod["terminationGracePeriodSeconds"] == pod_of(repository, "kserve")["terminationGracePeriodSeconds"] == 75


@pytest.mark.parametrize("kind", ["deployment", "kserve"])
def test_for_a_cpu(repository, kind):
    pod = pod_of(repository, kind)
    (container,) = pod["containers"]
    assert container["image"] == IMAGE
    assert container["startupProbe"]["httpGet"] == {"path": "/v2/health/ready", "port": 8000}
    assert (container["volumeMounts"][0]["mountPath"], pod["volumes"][0]["emptyDir"]["medium"]) == (
        "/dev/shm",
        "Memory",
    )
    assert "nvidia" not in json.dumps(pod)


@pytest.mark.parametrize("kind", ["deployment", "kserve"])
def test_pods_go_where_every_plan_loads(repository, kind):
    def terms():
        affinity = pod_of(repository, kind)["affinity"]["nodeAffinity"]
        found = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        return [[(one["key"], one["operator"], *one["values"]) for one in term["matchExpressions"]] for term in found]

    as_plans(repository, "m", "8.0", hardware_compatibility="ampere_plus")
    assert terms() == [[(MAJOR, "Gt", "7")]]
    as_plans(repository, "fleet", "7.5", "8.9", "9.0")
    assert terms() == [[(MAJOR, "In", "8"), (MINOR, "In", "9")], [(MAJOR, "In", "9"), (MINOR, "In", "0")]]
    as_plans(repository, "hopper", "9.0")
    pod = pod_of(repository, kind)
    assert pod["nodeSelector"] == {MAJOR: "9", MINOR: "0"}
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    with pytest.raises(InputError, match="need 1 GPU"):
        pod_of(repository, kind, gpus=0)
    as_plans(repository, "ada", "8.9")
    with pytest.raises(InputError, match="no type of GPU has a plan of every model"):
        pod_of(repository, kind)


@pytest.mark.parametrize(
    "options",
    [
        {"image": "speech:1"},
        {"image": "a\nb: c"},
        {"name": "Speech"},
        {"namespace": "a.b"},
        {"memory": "8"},
        {"cpu": "0"},
    ],
    ids=str,
)
def test_what_a_cluster_would_refuse(repository, options):
    with pytest.raises(InputError):
        triton_builder.manifests(repository, **{"image": IMAGE} | options)


def test_only_its_own_file_is_replaced(spec, repository, tmp_path):
    for replicas in (1, 2):
        triton_builder.manifests(repository, IMAGE, replicas=replicas, output=tmp_path / "triton.yaml")
    assert "replicas: 2" in (tmp_path / "triton.yaml").read_text()
    with pytest.raises(InputError, match="was not written by this command"):
        triton_builder.manifests(repository, IMAGE, output=spec)
