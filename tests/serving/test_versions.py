import pytest

import triton_builder
from triton_builder.core.evidence import Plan
from triton_builder.core.gpu import Gpu
from triton_builder.core.runtime import Runtime
from triton_builder.formats import find_conflicts
from triton_builder.serving.repository.manifest_file import read_manifest

A100, H100, T4 = (
    Gpu(name=name, compute_capability=cc) for name, cc in (("A100", "8.0"), ("H100", "9.0"), ("T4", "7.5"))
)
TENSORRT_11 = {"Env": ["TRT_VERSION=11.2.1.2"]}


@pytest.mark.parametrize(
    ("config", "gpus", "settings", "certainties"),
    [
        (TENSORRT_11, [A100], {}, []),
        ({"Labels": {"com.nvidia.tensorrt.version": "11.2.1.2+cuda13.4"}}, [], {}, []),
        ({"Env": ["TRT_VERSION=11.2.1.9"]}, [], {}, [True]),
        ({"Env": ["TRT_VERSION=11.3.0.1"]}, [], {"version_compatible": True}, []),
        ({"Env": ["TRT_VERSION=11.1.0.1"]}, [], {"version_compatible": True}, [True]),
        ({"Env": ["NVIDIA_TRITON_SERVER_VERSION=25.03"]}, [], {}, [False]),
        ({"Env": ["NVIDIA_TRITON_SERVER_VERSION=25.03", "TRT_VERSION=11.2.1.2"]}, [], {}, []),
        ({}, [], {}, []),
        (TENSORRT_11, [H100], {}, [True]),
        (TENSORRT_11, [A100, H100], {}, [False]),
        (TENSORRT_11, [H100], {"hardware_compatibility": "ampere_plus"}, []),
        (TENSORRT_11, [T4], {"hardware_compatibility": "ampere_plus"}, [True]),
    ],
)
def test_a_plan_from_tensorrt_11_on_an_a100(repository, config, gpus, settings, certainties):
    plan = Plan(
        file="model.plan",
        library="tensorrt",
        library_version="11.2.1.2",
        level="checked",
        profiles=[],
        gpu=A100,
        **settings,
    )
    manifest = read_manifest(repository / "m").model_copy(
        update={"format": "tensorrt", "platform": "tensorrt_plan", "plans": [plan]}
    )
    conflicts = find_conflicts(manifest, Runtime.of_image("image", config, gpus))
    assert [conflict.certain for conflict in conflicts] == certainties


def test_a_build_without_a_container_goes_by_the_release_table(spec):
    (model,) = triton_builder.build(spec, ["models.m.format=torchscript", "triton=24.10"], server="none").models
    assert "torch 2.5 in Triton 24.10 may not load it" in model.notes[0]
