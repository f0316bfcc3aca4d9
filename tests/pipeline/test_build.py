"""The main job from end to end, with real workers and the real server."""

import json
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

import triton_builder
from helpers import config_of, contents, levels, save_weights, statuses, write_spec
from triton_builder import CheckError, InputError, MachineError
from triton_builder.serving.client import Endpoint, HttpClient

ALL = ["encoder", "decoder", "half", "roundtrip"]


@pytest.fixture
def copy(codec, tmp_path):
    return shutil.copytree(codec[0].parent, tmp_path / "copy") / "builder.yaml"


def changed(report):
    return {name: status for name, status in statuses(report).items() if status != "unchanged"}


def test_every_model_is_served_over_both_protocols_and_in_merged_batches(codec):
    spec, report = codec
    assert [model.name for model in report.models] == ALL
    assert {(model.level, *model.served.protocols) for model in report.models} == {("served", "grpc", "http")}
    assert all(model.served.largest_merged_batch > 1 for model in report.models[:3])
    assert "has not been run" in report.models[1].details[0]
    assert sorted(path.name for path in report.repository.iterdir()) == sorted(ALL)
    assert not list(spec.parents[1].rglob("ran"))


def test_the_manifest_says_what_was_proven_and_names_no_path(codec):
    spec, report = codec
    text = (report.repository / "decoder/manifest.json").read_text()
    manifest = json.loads(text)
    assert (manifest["format_version"], manifest["level"], manifest["plans"][0]["level"]) == (1, "served", "compiled")
    assert manifest["weights"][0]["checkpoint"] == "Codec.safetensors"
    assert {"1/model.onnx", "1/model.rtx.plan", "config.pbtxt", "cases.safetensors"} < manifest["files"].keys()
    assert {check["sizes"]["seq"] for check in manifest["checks"]} > {4, 16, 64}
    assert {"torch", "onnxruntime", "triton-builder"} < manifest["tools"].keys()
    assert str(spec.parents[1]) not in text


def test_the_ensemble_gives_pytorchs_answer_to_a_new_request(codec, tmp_path):
    repository, module = codec[1].repository, save_weights(tmp_path, "Codec")
    assert [tensor.name for tensor in config_of(repository / "roundtrip").output] == ["decoder_signal", "energy"]
    signal, gain = torch.randn(3, 3, 38), torch.randn(3)
    with (
        triton_builder.serve(repository, server="embedded") as server,
        closing(HttpClient(Endpoint(server.http_url, 60))) as client,
    ):
        inputs = {"signal": signal.numpy(), "gain": gain.numpy()[:, None]}
        got = client.infer("roundtrip", 1, inputs, ["decoder_signal", "energy"])
    want = module.decode(module.encoder(signal), gain)
    np.testing.assert_allclose(got["decoder_signal"], want["signal"].detach(), atol=1e-5)
    np.testing.assert_allclose(got["energy"][:, 0], want["energy"].detach(), atol=1e-5)


def test_an_unchanged_build_touches_nothing_and_imports_nothing_heavy(copy):
    def stamps():
        return {path: path.stat().st_ctime_ns for path in (copy.parent / "model_repository").rglob("*")}

    before = stamps()
    code = (
        "import sys, triton_builder\n"
        "report = triton_builder.build(sys.argv[1], server='embedded')\n"
        "print({model.status for model in report.models}, {'torch', 'numpy', 'grpc'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code, copy], text=True) == "{'unchanged'} set()\n"
    assert stamps() == before


def test_a_change_to_one_model_rebuilds_that_model_only(copy):
    report = triton_builder.build(copy, ["models.encoder.format=onnx"], server="none")
    assert changed(report) == {"encoder": "built", "roundtrip": "cached"}


def test_new_weights_rebuild_only_their_source(tmp_path):
    spec = write_spec(tmp_path, models={"a": {"source": "Plain"}, "b": {"source": "Positions"}})
    triton_builder.build(spec, server="none")
    module, x = save_weights(tmp_path, "Plain", seed=8), torch.randn(1, 4, 8)
    report = triton_builder.build(spec, server="none")
    assert changed(report) == {"a": "built"}
    torch.testing.assert_close(torch.jit.load(report.repository / "a/1/model.pt")(x), module(x))


def test_only(copy, tmp_path):
    def built(*only):
        return list(statuses(triton_builder.build(copy, repository=tmp_path / "out", only=only, server="none")))

    assert built("decoder") == ["decoder"]
    assert built("roundtrip") == ["encoder", "decoder", "roundtrip"]
    with pytest.raises(InputError, match="did you mean 'decoder'"):
        built("decodr")


def test_only_does_not_break_a_published_ensemble(copy):
    with pytest.raises(InputError, match="published roundtrip relies on"):
        triton_builder.build(copy, ["models.encoder.batching=false"], only=["encoder"], server="none")


def test_a_checked_model_is_validated_once_a_server_is_asked_for(spec):
    (model,) = triton_builder.build(spec, server="embedded").models
    assert (model.status, model.level) == ("cached", "served")


def test_a_model_without_batching_is_served(spec):
    (model,) = triton_builder.build(spec, ["models.m.batching=false"], server="embedded").models
    assert (model.max_batch_size, model.level) == (0, "served")


def test_a_model_that_the_server_cannot_run_is_published_only_if_none_is_asked_for(spec, repository):
    before, pinned = contents(repository), ["models.m.instances.kind=gpu"]
    with pytest.raises(MachineError, match="m needs a GPU") as caught:
        triton_builder.build(spec, pinned)
    assert "--server none" in caught.value.fix
    assert contents(repository) == before
    assert levels(triton_builder.build(spec, pinned, server="none")) == {"m": "checked"}


def test_one_failure_publishes_nothing_and_keeps_the_finished_work(tmp_path):
    short = {"dims": {"seq": {"max": 40}}}
    spec = write_spec(tmp_path, "LongBranch", {"good": short, "bad": {}})
    with pytest.raises(CheckError, match=r"^bad: "):
        triton_builder.build(spec, server="none")
    assert not (tmp_path / "model_repository").exists()
    assert statuses(triton_builder.build(spec, only=["good"], server="none")) == {"good": "cached"}


def test_a_damaged_cache_entry_is_built_again(spec, repository, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_BUILDER_CACHE", str(shutil.copytree(cache, tmp_path / "cache", symlinks=True)))
    for graph in (tmp_path / "cache/models").rglob("model.onnx"):
        graph.write_text("damaged")
    before = contents(repository)
    assert statuses(triton_builder.build(spec, server="none")) == {"m": "built"}
    assert contents(repository) == before


def test_a_crash_in_the_users_code_is_reported(spec):
    (spec.parent / "model.py").write_text("import os\nprint('last words')\nos.kill(os.getpid(), 9)")
    with pytest.raises(CheckError, match="killed by SIGKILL at this step: Masked: loading\nlast words"):
        triton_builder.build(spec, server="none")


def test_likely_slips_are_pointed_out(spec):
    renamed = spec.read_text().replace("      x:", "      signal:").replace("      t:", "      time:")
    spec.write_text(renamed)
    (model,) = triton_builder.build(spec, "sources.Masked.checkpoint=null", only="m", server="none").models
    assert "passed by order: x=signal, t=time" in model.notes[0]
    assert "may be untrained" in model.notes[1]


def test_a_first_dim_of_another_name_than_batch_is_pointed_out(tmp_path):
    model = {"inputs": {"x": {"dtype": "float32", "shape": ["Batch", 8]}}}
    report = triton_builder.build(write_spec(tmp_path, models={"m": model}, dims={"Batch": {"max": 4}}), server="none")
    assert "only a dim named 'batch' is Triton's batch, and 'Batch' is not" in report.models[0].notes[0]
