"""`tune` on the real server, the spec that it writes, and the report of it all."""

import html.parser
import json
import math
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
import torch

import triton_builder
from helpers import X, config_of, export, load, run, save_weights, write_spec
from triton_builder import InputError
from triton_builder.formats import load_project
from triton_builder.performance.measurement.results import BenchReport, Result
from triton_builder.performance.tuning.overlay import written_out
from triton_builder.performance.tuning.results import Candidate
from triton_builder.performance.tuning.search import Space, search
from triton_builder.system.saved import read_saved

MARKUP = "<img src=x onerror=alert(1)>&"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Whatever the clock says, a candidate with one thread counts as the fastest."""
    folder = tmp_path_factory.mktemp("tune")
    spec = write_spec(folder, models={"m": {"format": "onnx", "tolerance": 1e-4, "instances": 1}}, repository=MARKUP)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Space, "parallelism", lambda *_: iter([{"instances": {"count": 2}, "threads": 1}]))
        patch.setattr(Space, "batching", lambda *_: iter([]))
        patch.setattr(
            "triton_builder.performance.tuning.search._beats",
            lambda new, *_: bool(new.result and "threads" in new.settings),
        )
        report = triton_builder.tune(spec, formats=["onnx"], window=0.03, server="embedded", save=folder / "tune.json")
    return spec, report


def test_only_what_passes_the_checks_is_measured(tuned):
    own, int8, threads = tuned[1].models[0].candidates
    assert (int8.outcome, int8.result) == ("refused", None)
    assert "int8 export differs from PyTorch" in int8.reason
    for candidate in (own, threads):
        assert isinstance(candidate.result, Result)
        assert (candidate.result.concurrency, candidate.result.wrong) == (8, 0)


def test_the_winner_is_a_spec_that_builds(tuned, tmp_path):
    spec, report = tuned
    assert report.spec == spec.with_name("builder.tuned.yaml")
    assert not (spec.parent / MARKUP).exists()
    built = triton_builder.build(report.spec, repository=tmp_path / "models", server="none")
    config = config_of(built.repository / "m")
    assert built.models[0].status == "cached"
    assert (config.instance_group[0].count, config.parameters["intra_op_thread_count"].string_value) == (2, "1")


def test_a_file_of_the_users_is_not_overwritten(tuned):
    with pytest.raises(InputError, match="not what tune wrote"):
        triton_builder.tune(tuned[0], output=tuned[0])
    edited = tuned[0].with_name("edited.yaml")
    edited.write_text(tuned[1].spec.read_text() + "# reviewed\n")
    with pytest.raises(InputError, match="not what tune wrote"):
        triton_builder.tune(tuned[0], output=edited)


@pytest.mark.parametrize(("refused", "winner"), [("none", {"format": "onnx"}), ("onnx", None)])
def test_a_spec_that_is_ruled_out_cannot_win(tmp_path, refused, winner):
    """However fast it is."""
    measured = read_saved(BenchReport, Path(__file__).parents[1] / "stored/bench_1.json", "bench").results[0]

    def run_trial(settings):
        if settings.get("format") == refused:
            return Candidate(settings=settings, outcome="refused")
        result = measured.model_copy(update={"throughput": 1 if "format" in settings else 9})
        return Candidate(settings=settings, outcome="measured", result=result)

    space = Space(load_project(write_spec(tmp_path)).spec.models["m"], False, False, 8, ["onnx"], ["fp32"])
    found = search(space, SimpleNamespace(run=run_trial, name="m", largest_batch=4, percentile="p95"), math.inf)
    assert (found.winner and found.candidates[found.winner].settings) == winner


@pytest.mark.parametrize(("on_gpu", "budgets"), [(True, [40, 64]), (False, [])])
def test_larger_budgets_are_tried_on_a_gpu_up_to_a_full_batch(tmp_path, on_gpu, budgets):
    dims = {"batch": {"max": 4}, "tokens": {"max": 16, "budget": 20}}
    model = {"format": "onnx", "dims": dims, "inputs": {"x": {"dtype": "float32", "shape": ["batch", "tokens"]}}}
    project = load_project(spec := write_spec(tmp_path, models={"m": model}))
    own = project.spec.models["m"]
    space = Space(own, on_gpu, False, 8, (), (), is_behind_task=True, dims=project.dims("m"))
    overrides = [f"models.m.dims={json.dumps(written_out(own, one)['dims'])}" for one in space.budgets()]
    tried = [load_project(spec, [override]).dims("m")["tokens"] for override in overrides]
    assert [(dim.max, dim.budget) for dim in tried] == [(16, budget) for budget in budgets]


def test_a_choice_of_formats_that_leaves_nothing_is_refused(tuned):
    with pytest.raises(InputError, match=r"no candidate for m on a CPU\n.*onnx fp32, onnx int8, torchscript fp32"):
        triton_builder.tune(tuned[0], formats=["tensorrt"])


def test_no_candidate_within_the_budget_is_status_1(tuned):
    done = run("tune", tuned[0], "--latency-budget=1e-6", "--time-limit=0.001", "--window=0.03", "--server=embedded")
    assert done.returncode == 1
    assert "over budget" in done.stdout
    assert "no candidate is right and within the budget" in done.stderr
    assert "m: trying" in done.stderr  # a line for each candidate, in a log too


def test_extends_changes_keys_and_keeps_the_bases_paths(tmp_path):
    base = write_spec(tmp_path / "base", models={"a": {}, "b": {}})
    (tmp_path / "more.yaml").write_text(
        "extends: base/builder.yaml\nseed: 3\nmodels: {a: {format: onnx}}\ndims: {new: {max: 3}}"
    )
    project = load_project(tmp_path / "more.yaml", ["seed=4"])
    formats = [model.format for model in project.spec.models.values()]
    assert (project.folder, project.spec.seed, formats) == (base.parent, 4, ["onnx", "torchscript"])
    (tmp_path / "loop.yaml").write_text("extends: loop.yaml")
    with pytest.raises(InputError, match="extends another spec in turn"):
        load_project(tmp_path / "loop.yaml")


@pytest.mark.parametrize("keep_fp32", [[], ["fc"]])
def test_int8_within_its_tolerance(tmp_path, keep_fp32):
    model = {"format": "onnx", "precision": "int8", "keep_fp32": keep_fp32, "inputs": {"x": X | {"range": [-3, 3]}}}
    entry, x = export(write_spec(tmp_path, models={"m": model})), torch.rand(2, 6, 8) * 6 - 3
    operators = {node.op_type for node in onnx.load(entry.folder / "artifact/model.onnx").graph.node}
    assert ("MatMulIntegerToFloat" in operators) == (not keep_fp32)
    assert torch.allclose(load(entry)(x)[0], save_weights(tmp_path, "Plain")(x), atol=0.05)


def test_int8_that_is_too_coarse_for_large_inputs_asks_for_a_range(tmp_path):
    with pytest.raises(triton_builder.CheckError, match=r"(?s)with large values in 'x'.*the input's 'range'"):
        export(write_spec(tmp_path, models={"m": {"format": "onnx", "precision": "int8"}}))


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_page_in_which_names_stay_text(tuned, tmp_path):
    spec = tuned[0]
    repository = triton_builder.build(spec, server="none").repository
    saved = json.loads((spec.parent / "tune.json").read_text())
    results = [one["result"] | {"notes": [MARKUP]} for one in saved["models"][0]["candidates"] if one["result"]]
    bench = {"format_version": 1, "server": "embedded", "server_version": "2", "results": results, "failures": []}
    (tmp_path / "bench.json").write_text(json.dumps(bench))
    assert (
        run("report", repository, "--bench=bench.json", "--tune", spec.parent / "tune.json", cwd=tmp_path).returncode
        == 0
    )
    page = Page((tmp_path / "report.html").read_text())
    assert not {"img", "script", "link"} & set(page.tags)
    assert page.links == ["#model-1"]
    assert page.text.count(MARKUP) == 3  # the title, the heading, and the note that both results have
    checks = json.loads((repository / "m/manifest.json").read_text())["checks"]
    assert (page.tags.count("svg"), page.tags.count("circle")) == (3, 2 * len(checks) + 2)
    for said in ("Not run on Triton", "not NVIDIA's native", "winner", "refused: m: the int8 export differs"):
        assert said in page.text
    assert "Special values tried: zeros in 'x'; padding at the end in 'x'" in page.text


def test_ctrl_c_keeps_the_candidates_so_far(spec, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Space, "parallelism", interrupt)
    options = {"formats": ["onnx"], "precisions": ["fp32"], "window": 0.05, "server": "embedded"}
    with pytest.raises(KeyboardInterrupt) as caught:
        triton_builder.tune(spec, save=tmp_path / "tune.json", **options)
    saved = json.loads((tmp_path / "tune.json").read_text())
    assert saved == caught.value.report.model_dump(mode="json")
    assert (saved["interrupted"], saved["models"][0]["candidates"][0]["outcome"]) == (True, "measured")
