"""One repository for several types of GPU. With no GPU here, what a runner would leave in the cache is made up."""

import dataclasses
import json
import shutil

import pytest

import triton_builder
from helpers import config_of, write_spec
from triton_builder import InputError, MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.core.runtime import Runtime
from triton_builder.formats import find_conflicts, load_project
from triton_builder.pipeline.keys import keys_of
from triton_builder.pipeline.lookup import state_of
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.sources.fetching import with_files
from triton_builder.system.cache.shared import URL, SharedCache
from triton_builder.system.cache.store import Cache

CAPABILITIES = {"A100": "8.0", "L4": "8.9"}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    spec = write_spec(folder / "project", models={"plan": {"format": "tensorrt"}, "script": {}}, gpus=["A100", "L4"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_BUILDER_CACHE", str(folder / "cache"))
        triton_builder.build(spec, server="none")
    return folder


@pytest.fixture
def spec(stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv(URL, str(tmp_path / "shared"))
    monkeypatch.setenv("TRITON_BUILDER_CACHE", str(tmp_path / "assembler"))
    ignore = shutil.ignore_patterns("*model_repository*")
    return shutil.copytree(stand_ins / "project", tmp_path / "project", ignore=ignore) / "builder.yaml"


@pytest.fixture
def runner(stand_ins, spec, tmp_path):
    """Shares entries as `build --gpu TYPE` on that GPU would, made from the CPU's."""
    entries = [Cache(stand_ins / "cache").models.read(folder) for folder in stand_ins.glob("cache/models/*/*")]

    def run(kind, tensorrt="11.2.1.2"):
        cache, gpu = Cache(tmp_path / kind), Gpu(name=kind, compute_capability=CAPABILITIES[kind])
        project = dataclasses.replace(with_files(load_project(spec), ["plan", "script"], cache), gpu_type=gpu)
        for entry in entries:
            name, plans = "plan" if entry.record.plans else "script", entry.record.plans
            if plans and plans[0].gpu_type != kind:
                continue
            built = shutil.copytree(entry.folder, tmp_path / "built", ignore=shutil.ignore_patterns("*.json", "*.onnx"))
            changes = {"gpu": gpu}
            if plans:
                file = plans[0].file.replace(".rtx", "")
                (built / "artifact" / plans[0].file).rename(built / "artifact" / file)
                fields = {"file": file, "level": "checked", "gpu": gpu, "library_version": tensorrt}
                changes |= {"platform": "tensorrt_plan", "plans": [plans[0].model_copy(update=fields)]}
            record = entry.record.model_copy(update=changes)
            stored = cache.models.store(keys_of(project, name, gpu, cache).check, built, record, entry.facts())
            SharedCache.from_environment(cache).offer(stored, state_of(project, name, cache))

    return run


def test_on_a_cpu_each_type_gets_its_own_stand_in(stand_ins):
    folder = stand_ins / "project/model_repository/plan"
    files = {path.name: path.read_bytes() for path in (folder / "1").iterdir()}
    assert files.keys() == {"model.onnx", "model.sm80.rtx.plan", "model.sm89.rtx.plan"}
    assert files["model.sm80.rtx.plan"] != files["model.sm89.rtx.plan"]
    assert not config_of(folder).cc_model_filenames
    assert len(list(stand_ins.glob("cache/models/*/*"))) == 3


def test_runners_that_share_a_cache_make_one_repository(spec, runner):
    runner("A100")
    with pytest.raises(MachineError, match=r"no cache has plan for L4.*\n.*--gpu L4"):
        triton_builder.build(spec, target="gpu", server="none")
    assert not (spec.parent / "model_repository").exists()
    runner("L4")
    report = triton_builder.build(spec, target="gpu", server="none")
    folder = report.repository / "plan"
    assert dict(config_of(folder).cc_model_filenames) == {"8.0": "model.sm80.plan", "8.9": "model.sm89.plan"}
    assert sorted(path.name for path in (folder / "1").iterdir()) == ["model.sm80.plan", "model.sm89.plan"]
    assert [plan["gpu_type"] for plan in json.loads((folder / "manifest.json").read_text())["plans"]] == ["A100", "L4"]
    for capability, conflicts in {"8.9": 0, "9.0": 1}.items():
        server = Runtime("a server", gpus=[Gpu(name="a card", compute_capability=capability)])
        assert len(list(find_conflicts(read_manifest(folder), server))) == conflicts

    with pytest.raises(InputError, match="published with a plan for A100"):
        triton_builder.build(spec, target="gpu", gpus=["L4"], server="none")
    with pytest.raises(MachineError, match="no GPU answers"):
        triton_builder.build(spec, target="auto", server="none")


def test_plans_from_two_versions_of_tensorrt_are_not_joined(spec, runner):
    runner("A100")
    runner("L4", tensorrt="11.3.0.1")
    with pytest.raises(MachineError, match=r"A100 and L4 are from TensorRT 11\.2\.1\.2 and 11\.3\.0\.1"):
        triton_builder.build(spec, target="gpu", server="none")


@pytest.mark.parametrize(
    ("gpus", "complaint"),
    [
        ("[h100]", "did you mean 'H100'"),
        ("[L4, L40S]", "both have compute capability 8.9"),
        ("{Mine: 89}", "a compute capability such as 8.9"),
        ("L4", "expected a list"),
    ],
)
def test_wrong_types(spec, gpus, complaint):
    with pytest.raises(InputError, match=complaint):
        load_project(spec, [f"gpus={gpus}"])


def test_types_by_compute_capability_and_by_choice(spec):
    assert load_project(spec, ["gpus={RTX-5090: 12.0, B200: '10.0'}"]).spec.gpus == {"RTX-5090": "12.0", "B200": "10.0"}
    with pytest.raises(InputError, match="has no 'T4G'; choose from: A100, L4"):
        triton_builder.build(spec, gpus=["T4G"])
