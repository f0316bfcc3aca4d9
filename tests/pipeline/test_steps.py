"""Which steps a change reruns, dry runs, keeping going, and workers side by side."""

import json
import shutil

import grimp
import pytest
import torch

import triton_builder
from helpers import contents, export, run, statuses, write_spec
from triton_builder import CheckError, InputError
from triton_builder.core.errors import Bug
from triton_builder.pipeline.executors import local
from triton_builder.pipeline.keys import CHECK_CODE, TASK_CODE

EVERY_STEP = ["export", "compile", "check", "publish"]


@pytest.fixture(scope="module")
def _built(tmp_path_factory):
    spec = write_spec(
        tmp_path_factory.mktemp("steps"), "Perceptron", {"m": {"format": "tensorrt", "precision": "fp16"}}
    )
    assert triton_builder.build(spec, server="none").models[0].steps == EVERY_STEP
    return spec


@pytest.fixture
def plan(_built, tmp_path):
    return shutil.copytree(_built.parent, tmp_path / "project") / "builder.yaml"


@pytest.mark.parametrize(
    ("override", "steps", "reason"),
    [
        ("models.m.export_as=m.plan", [], None),
        ("models.m.instances=2", ["publish"], "instances changed"),
        ("models.m.tolerance=0.03", ["check", "publish"], "tolerance changed"),
        ("models.m.format=onnx", ["export", "check", "publish"], "format changed"),
        ("models.m.profiles=[{batch: {max: 1}}, {batch: {min: 2}}]", EVERY_STEP[1:], "profiles changed"),
        ("dims.batch.max=6", EVERY_STEP, "dims, profiles changed"),
        ("models.m.opset=17", EVERY_STEP, "opset changed"),
    ],
)
def test_a_change_reruns_its_own_step_and_the_later_ones_as_a_dry_run_says(plan, override, steps, reason):
    before = contents(plan.parent)
    (planned,) = triton_builder.build(plan, [override], server="none", dry_run=True).models
    assert (planned.steps, planned.reason, contents(plan.parent)) == (steps, reason, before)
    (built,) = triton_builder.build(plan, [override], server="none").models
    assert (built.steps, built.status) == (steps, planned.status)


def test_a_tolerance_below_the_measured_error_fails_without_an_export_of_that_route(plan, caplog):
    caplog.set_level("INFO", "triton_builder")
    with pytest.raises(CheckError, match="differs from PyTorch"):
        triton_builder.build(plan, ["models.m.tolerance=1e-6", "models.m.opset=18"], server="none")
    assert "m: tolerance changed" in caplog.messages
    assert "m: checking (trace)" in caplog.messages
    assert "m: exporting to tensorrt (trace)" not in caplog.messages


def test_the_export_of_a_failed_build_serves_a_wider_tolerance(tmp_path):
    spec = write_spec(tmp_path, "Positions", {"m": {"precision": "bf16", "tolerance": 1e-6}})
    with pytest.raises(CheckError):
        triton_builder.build(spec, server="none")
    assert triton_builder.build(spec, ["models.m.tolerance=0.05"], server="none").models[0].steps == [
        "check",
        "publish",
    ]


def test_a_dry_run_names_the_file_that_changed_and_makes_no_repository(plan):
    with (plan.parent / "model.py").open("a") as code:
        code.write("\n")
    done = run("build", plan, "--dry-run", "--repository", plan.parent / "new")
    assert "export, compile, check, validate, publish   model.py changed" in done.stdout
    assert not list(plan.parent.glob("*new*"))


def test_keeping_going_reports_every_failure_and_publishes_nothing(tmp_path):
    models = {
        "wrong": {"source": "LongBranch"},
        "misspelt": {"module": "fcc"},
        "good": {},
        "refused": {"config": {"parameters": {"INFERENCE_MODE": "maybe"}}},
        "crashes": {"source": "Normed"},
    }
    spec = write_spec(tmp_path, models=models)
    with (tmp_path / "model.py").open("a") as code:
        code.write("\nimport os\nNormed.forward = lambda self, x: os.abort()\n")
    done = run("build", spec, "--keep-going", "--jobs=2", "--server=embedded", "--json")
    failures = {one["model"]: one["message"] for one in json.loads(done.stdout)["error"]["failures"]}
    causes = {"wrong": "differs from", "misspelt": "no 'fcc'", "refused": "INFERENCE_MODE", "crashes": "SIGABRT"}
    assert {name: causes[name] in message for name, message in failures.items()} == dict.fromkeys(causes, True)
    assert (done.returncode, "4 of 5 models failed" in done.stderr) == (2, True)
    assert not (tmp_path / "model_repository").exists()


MEET = """
import ctypes, os, time
libc, marks = ctypes.CDLL(None), {marks!r}
libc.mkdir(f"{{marks}}/{{os.getpid()}}".encode(), 0o755)
"""


def two_models(tmp_path, code):
    """Each worker leaves a mark, and `code` may count the marks."""
    spec, marks = write_spec(tmp_path / "project", models={"a": {}, "b": {}}), tmp_path / "marks"
    marks.mkdir()
    with (spec.parent / "model.py").open("a") as file:
        file.write(MEET.format(marks=str(marks)) + code)
    return spec, marks


def test_two_jobs_run_at_the_same_time_and_one_that_is_killed_runs_again_alone(tmp_path):
    code = """
for _ in range(6000):
    if len(others := sorted(map(int, os.listdir(marks)))) > 1:
        break
    time.sleep(0.01)
assert len(others) > 1, "it ran alone"
if len(others) == 2 and os.getpid() == others[0]:
    os.kill(os.getpid(), 9)
"""
    spec, marks = two_models(tmp_path, code)
    assert statuses(triton_builder.build(spec, server="none", jobs=2)) == {"a": "built", "b": "built"}
    assert len(list(marks.iterdir())) == 3


def test_jobs_wait_for_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "available_memory", lambda: 2**29)
    code = "assert not [pid for pid in map(int, os.listdir(marks)) if pid != os.getpid() and libc.kill(pid, 0) == 0]"
    spec, marks = two_models(tmp_path, code)
    triton_builder.build(spec, server="none", jobs=2)
    assert len(list(marks.iterdir())) == 2
    with pytest.raises(InputError, match="jobs must be above 0"):
        triton_builder.build(spec, jobs=0)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("formats.torchscript.export._follow_input_device", TypeError),
        ("verification.traces.observer._Observer._record", Bug),
    ],
)
def test_our_own_bug_is_not_taken_for_a_route_that_failed(tmp_path, monkeypatch, function, error):
    def broken(*_):
        if "observer" not in function or torch.jit.is_tracing():
            raise TypeError("ours")

    monkeypatch.setattr(f"triton_builder.{function}", broken)
    with pytest.raises(error, match="ours"):
        export(write_spec(tmp_path))


def test_the_key_of_a_check_covers_all_code_that_the_check_imports():
    graph = grimp.build_graph("triton_builder", exclude_type_checking_imports=True, cache_dir=None)
    packages = ("triton_builder.verification", "triton_builder.formats", "triton_builder.pipeline.worker.precision")
    orchestration = ("triton_builder/", "api/", "pipeline/", "serving/")  # which runs steps, and decides no result

    def imported_outside(code):
        modules = {module for package in packages for module in graph.find_upstream_modules(package, as_package=True)}
        paths = {module.removeprefix("triton_builder.").replace(".", "/") + "/" for module in modules}
        return [path for path in paths if not path.startswith((*code, *orchestration))]

    assert "system/large_arrays/" in imported_outside([])
    assert imported_outside(TASK_CODE) == []
    graph.remove_module("triton_builder.pipeline.worker.task_cases")  # runs only for a model whose key has its task's
    assert imported_outside(CHECK_CODE) == []
