import numpy as np
import pytest
from tritonclient.grpc import model_config_pb2 as pb

import triton_builder
from helpers import X, config_of
from triton_builder.core.cases import Case, within_limit
from triton_builder.core.evidence import Plan
from triton_builder.formats.tensorrt import TensorRt
from triton_builder.serving.repository.config import model_config
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.spec.schema import Model
from triton_builder.system.case_files import read_cases


def configured(spec, *settings):
    report = triton_builder.build(spec, [f"models.m.{setting}" for setting in settings], server="none")
    assert report.models[0].status != "built", "a Triton setting must not export anything"
    return config_of(report.repository / "m")


def signature(tensors):
    return [(t.name, pb.DataType.Name(t.data_type), list(t.dims), t.HasField("reshape")) for t in tensors]


def test_the_signature_with_batching(repository):
    config = config_of(repository / "m")
    assert (config.name, config.platform, config.max_batch_size) == ("m", "onnxruntime_onnx", 4)
    assert signature(config.input) == [
        ("x", "TYPE_FP32", [-1, 8], False),
        ("t", "TYPE_FP32", [1], True),
        ("mask", "TYPE_BOOL", [-1], False),
    ]
    assert signature(config.output)[2] == ("count", "TYPE_INT64", [1], True)
    assert config.HasField("dynamic_batching")


def test_the_signature_without_batching(spec):
    config = configured(spec, "batching=false")
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    assert signature(config.input)[:2] == [("x", "TYPE_FP32", [-1, -1, 8], False), ("t", "TYPE_FP32", [-1], False)]
    assert (config.model_warmup[0].batch_size, config.model_warmup[0].inputs["x"].dims) == (1, [2, 16, 8])


def test_warmup_files_hold_one_real_row(repository):
    (sample,) = config_of(repository / "m").model_warmup
    usual = read_cases(repository / "m/cases.safetensors")[1]
    assert (sample.batch_size, sample.inputs["x"].dims, sample.inputs["t"].dims) == (2, [16, 8], [1])
    assert (repository / "m/warmup" / sample.inputs["x"].input_data_file).read_bytes() == usual.inputs["x"][0].tobytes()


def test_triton_settings(spec, repository):
    config = configured(
        spec,
        "batching={max_queue_delay_us: 5000, preferred_sizes: [2, 4]}",
        "instances={count: 3, gpus: [1]}",
        "version=7",
        "warmup=false",
        r'config={response_cache: {enable: true}, parameters: {note: "a\" } name: \"b", threads: 2}}',
    )
    assert config.dynamic_batching.max_queue_delay_microseconds == 5000
    assert config.dynamic_batching.preferred_batch_size == [2, 4]
    assert config.instance_group == [pb.ModelInstanceGroup(count=3, kind="KIND_GPU", gpus=[1])]
    assert config.response_cache.enable
    assert {key: value.string_value for key, value in config.parameters.items()} == {
        "note": 'a" } name: "b',
        "threads": "2",
        "cudnn_conv_algo_search": "1",
    }
    assert [path.name for path in (repository / "m").iterdir() if path.is_dir()] == ["7"]


def test_a_gpu_plan_lists_all_its_profiles(repository):
    plan = Plan(file="model.plan", library="tensorrt", library_version="11", level="checked", profiles=[{}, {}, {}])
    record = read_manifest(repository / "m").model_copy(update={"platform": "tensorrt_plan", "plans": [plan]})
    model = Model(source="s", format="tensorrt", inputs={"x": X})
    (group,) = model_config("m", record, model, TensorRt().serving(record, model, None)).instance_group
    assert (group.kind, group.profile) == (pb.ModelInstanceGroup.KIND_GPU, ["0", "1", "2"])


@pytest.mark.parametrize(("limit", "kept"), [(100, [30, 60, 10]), (45, [30, 10]), (5, [10])])
def test_recorded_cases_are_capped_but_never_none(limit, kept):
    cases = [Case({}, {"x": np.zeros(size, np.uint8)}, {}) for size in (30, 60, 10)]
    assert [case.bytes for case in within_limit(cases, limit)] == kept
