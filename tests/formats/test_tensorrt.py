"""The builder, on the real TensorRT-RTX. Plans run only on a GPU: see tests/test_gpu.py."""

import onnx
import onnx.parser
import pytest
import tensorrt_rtx
import tensorrt_rtx as trt

from helpers import CODEC_MODELS, export, write_spec
from triton_builder import CheckError
from triton_builder.formats.tensorrt.builder import compile_plan, configure, logger_of
from triton_builder.spec.schema import TensorRT


def compile_graph(tmp_path, body, *, shapes=None, dtype="float", **settings):
    text = f'<ir_version: 9, opset_import: ["" : 18]> graph ({dtype}[N] x) => ({dtype}[M] y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    profiles = [shapes or {"x": [[1], [2], [8]]}]
    return compile_plan(
        trt, tmp_path / "model.onnx", profiles, TensorRT(**settings), tf32=False, timings=tmp_path / "timings"
    )


def test_a_decoders_profiles_come_from_running_its_encoder(tmp_path):
    profiles = [{"batch": {"max": 1}}, {"batch": {"min": 2, "opt": 3}}]
    models = CODEC_MODELS | {"decoder": CODEC_MODELS["decoder"] | {"profiles": profiles, "precision": "fp16"}}
    entry = export(write_spec(tmp_path, "Codec", models), "decoder")
    (plan,) = entry.record.plans
    assert plan.profiles == [
        {"latent": [[1, 4, 2], [1, 4, 8], [1, 4, 32]], "gain": [[1], [1], [1]]},
        {"latent": [[2, 4, 2], [3, 4, 8], [4, 4, 32]], "gain": [[2], [3], [4]]},
    ]
    assert (plan.library, plan.level, entry.record.platform) == ("tensorrt_rtx", "compiled", "onnxruntime_onnx")
    assert (entry.folder / "artifact/model.rtx.plan").stat().st_size > 10_000


@pytest.mark.parametrize("dtype", ["float", "float16", "bfloat16"])
def test_each_precision_compiles_by_its_types_alone(tmp_path, dtype):
    assert len(compile_graph(tmp_path, "y = Mul (x, x)", dtype=dtype, workspace="64MiB")) > 1000


def test_settings_reach_the_builder():
    builder = trt.Builder(logger_of(trt))
    settings = TensorRT(workspace="1GiB", version_compatible=True)
    config = configure(trt, builder, settings, tf32=True)
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 2**30
    assert config.get_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    assert config.get_flag(trt.BuilderFlag.TF32)
    assert not configure(trt, builder, TensorRT(), tf32=False).get_flag(trt.BuilderFlag.TF32)


def test_a_level_that_the_library_ignores_is_refused(tmp_path):
    with pytest.raises(CheckError, match="has no level 'ampere_plus'"):
        compile_graph(tmp_path, "y = Relu (x)", hardware_compatibility="ampere_plus")


def test_a_spec_with_compatibility_settings_builds_without_a_gpu(tmp_path):
    settings = {"version_compatible": True, "hardware_compatibility": "ampere_plus"}
    entry = export(write_spec(tmp_path, "Plain", {"m": {"format": "tensorrt", "tensorrt": settings}}))
    assert entry.record.plans[0].level == "compiled"


def test_a_damaged_timing_cache_is_no_obstacle(tmp_path):
    (tmp_path / "timings").write_bytes(b"damaged")
    assert len(compile_graph(tmp_path, "y = Relu (x)")) > 1000


@pytest.mark.parametrize(
    ("body", "shapes", "complaint"),
    [
        ("y = NoSuchOperation (x)", None, "cannot parse the graph: .+"),
        ("y = Relu (x)", {"z": [[1], [1], [1]]}, "the profile's are"),
        ("c = Constant <value = float[2] {1, 2}> ()  y = Add (x, c)", None, "does not hold over the whole profile"),
        ("c = Constant <value = float[3] {1, 2, 3}> ()  y = Add (x, c)", None, "could not build the plan: .+"),
    ],
)
def test_tensorrts_quiet_failures_are_loud(tmp_path, body, shapes, complaint):
    with pytest.raises(CheckError, match=complaint):
        compile_graph(tmp_path, body, shapes=shapes)


def test_an_operator_that_only_the_stand_in_lacks(tmp_path):
    with pytest.raises(CheckError) as caught:
        export(write_spec(tmp_path, "Selects", {"m": {"format": "tensorrt"}}))
    assert "may be TensorRT-RTX's alone" in caught.value.fix


def test_the_standard_plugins_are_registered(monkeypatch):
    calls = []
    monkeypatch.setattr(tensorrt_rtx, "init_libnvinfer_plugins", lambda *arguments: calls.append(arguments))
    assert calls == [(logger_of.__wrapped__(tensorrt_rtx), "")]
