"""Generates the Kubernetes objects that serve an image."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton_builder.core.errors import InputError
from triton_builder.core.gpu import AMPERE
from triton_builder.core.manifest import Manifest
from triton_builder.serving.api.settings import FINISH_SECONDS, KEY_VARIABLE
from triton_builder.serving.api.with_triton import API_PORT

Object = dict[str, Any]

GPU = "nvidia.com/gpu"
MAJOR, MINOR = f"{GPU}.compute.major", f"{GPU}.compute.minor"  # labels from NVIDIA's GPU Feature Discovery
PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
SECONDS_TO_STOP = 45  # the pause before the stop, 30 for requests under way, and Triton's exit


@dataclass(frozen=True)
class Workload:
    name: str
    namespace: str | None
    image: str
    replicas: int
    cpu: str
    memory: str
    shared_memory: str
    gpus: int
    placement: Object
    environment: Mapping[str, str]
    command: Sequence[str]  # empty for the image's own
    has_api: bool


def deployment_and_service(workload: Workload) -> list[Object]:
    labels = _labels(workload)
    numbers = PORTS | ({"api": API_PORT} if workload.has_api else {})
    ports = [{"name": name, "containerPort": port} for name, port in numbers.items()]
    container = _container(workload, "triton", ports, {"memory": workload.memory})
    container["lifecycle"] = _pause_before_the_stop()
    pod = _pod(workload, container) | {
        "terminationGracePeriodSeconds": _seconds_to_stop(workload),
        "automountServiceAccountToken": False,
    }
    deployment = {
        "replicas": workload.replicas,
        "selector": {"matchLabels": labels},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        "template": {"metadata": {"labels": _labels(workload)}, "spec": pod},
    }
    exposed = [{"name": name, "port": port, "targetPort": name} for name, port in numbers.items()]
    return [
        _object("apps/v1", "Deployment", workload, deployment),
        _object("v1", "Service", workload, {"selector": _labels(workload), "ports": exposed}),
    ]


def inference_service(workload: Workload) -> list[Object]:
    """Returns a KServe InferenceService. KServe routes to one port, and sets small defaults for omitted limits."""
    ports = [{"containerPort": PORTS["http"], "protocol": "TCP"}]
    container = _container(workload, "kserve-container", ports, {"cpu": workload.cpu, "memory": workload.memory})
    predictor = {"minReplicas": workload.replicas, **_pod(workload, container)}
    if workload.has_api:
        container["lifecycle"] = _pause_before_the_stop()
        predictor["terminationGracePeriodSeconds"] = _seconds_to_stop(workload)
    service = _object("serving.kserve.io/v1beta1", "InferenceService", workload, {"predictor": predictor})
    # Knative, KServe's other mode, refuses node selectors unless its features are switched on.
    service["metadata"]["annotations"] = {"serving.kserve.io/deploymentMode": "Standard"}
    return [service]


def placement_for(manifests: Collection[Manifest]) -> Object:
    """Returns the node selector or affinity for the nodes on which every TensorRT plan loads."""
    needs = {one.name: one.compute_capabilities for one in manifests if one.serves_plan}
    exact = [capabilities for capabilities in needs.values() if capabilities is not None]
    if not exact:
        return _affinity([[{"key": MAJOR, "operator": "Gt", "values": [str(AMPERE - 1)]}]]) if needs else {}
    lowest = AMPERE if None in needs.values() else 0
    pairs = sorted(one.split(".") for one in set.intersection(*exact) if float(one) >= lowest)
    choices = [dict(zip((MAJOR, MINOR), pair, strict=True)) for pair in pairs]
    if not choices:
        plans = "; ".join(f"{name}: {', '.join(sorted(found or ['Ampere or later']))}" for name, found in needs.items())
        raise InputError(f"no type of GPU has a plan of every model ({plans})", "Build them all for the same 'gpus'.")
    if len(choices) == 1:
        return {"nodeSelector": choices[0]}
    return _affinity([[{"key": key, "operator": "In", "values": [one[key]]} for key in one] for one in choices])


def _affinity(alternatives: list[list[Object]]) -> Object:
    terms = [{"matchExpressions": expressions} for expressions in alternatives]
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


def _pause_before_the_stop() -> Object:
    """Requests still arrive for a moment after a pod is told to stop."""
    return {"preStop": {"exec": {"command": ["sleep", "5"]}}}


def _seconds_to_stop(workload: Workload) -> int:
    """The API's requests finish first, and then those that were sent to the tasks directly."""
    return SECONDS_TO_STOP + (FINISH_SECONDS if workload.has_api else 0)


def _environment(workload: Workload) -> list[Object]:
    variables: list[Object] = [{"name": key, "value": value} for key, value in workload.environment.items()]
    if workload.has_api:
        secret = {"name": f"{workload.name}-api", "key": "key", "optional": True}
        variables.append({"name": KEY_VARIABLE, "valueFrom": {"secretKeyRef": secret}})
    return variables


def _labels(workload: Workload) -> dict[str, str]:
    return {"app.kubernetes.io/name": workload.name}


def _object(api: str, kind: str, workload: Workload, spec: Object) -> Object:
    namespace = {"namespace": workload.namespace} if workload.namespace else {}
    metadata = {"name": workload.name, **namespace, "labels": _labels(workload)}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def _pod(workload: Workload, container: Object) -> Object:
    pod: Object = {
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": workload.shared_memory}}],
    }
    if workload.gpus:
        pod["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    return pod | workload.placement


def _container(workload: Workload, name: str, ports: list[Object], limits: Object) -> Object:
    def probe(state: str, failures: int) -> Object:
        request = {"path": f"/v2/health/{state}", "port": PORTS["http"]}
        return {"httpGet": request, "periodSeconds": 5, "timeoutSeconds": 3, "failureThreshold": failures}

    return {
        "name": name,
        "image": workload.image,
        **({"args": list(workload.command)} if workload.command else {}),
        "env": _environment(workload),
        "ports": ports,
        "resources": {
            "requests": {"cpu": workload.cpu, "memory": workload.memory},
            "limits": limits | ({GPU: str(workload.gpus)} if workload.gpus else {}),
        },
        "startupProbe": probe("ready", 120),  # ten minutes to load and warm up
        "readinessProbe": probe("ready", 3),
        "livenessProbe": probe("live", 6),
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
