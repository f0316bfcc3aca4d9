"""Models with state, from the spec to interleaved sequences on Triton."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import triton_builder
from helpers import X, config_of, export, save_weights, write_spec
from triton_builder import CheckError, InputError
from triton_builder.formats import load_project
from triton_builder.serving.client import Endpoint, HttpClient, Position, RequestFailed, new_sequence

DIMS = {"batch": {"max": 4}, "seq": {"min": 1, "opt": 3, "max": 6}, "past": {"min": 0, "opt": 8, "max": 40}}
HIDDEN = {"dtype": "float32", "shape": [2, "batch", 5]}
# The outputs' names sort the other way round than the inputs'.
LSTM = {
    "source": "Recurrent",
    "inputs": {"x": X, "h": HIDDEN, "c": HIDDEN},
    "outputs": ["y", "a", "b"],
    "batch_axis": {"h": 1, "c": 1, "a": 1, "b": 1},
    "state": {"h": {"next": "a", "initial": "start"}, "c": "b"},
}
GROWING = {
    "source": "Remembering",
    "inputs": {
        "x": X,
        "memory": {"dtype": "float32", "shape": ["batch", "past", 8]},
        "count": {"dtype": "int64", "shape": ["batch"], "range": [0, 50]},
    },
    "outputs": ["y", "next_memory", "next_count"],
    "state": {"memory": "next_memory", "count": {"next": "next_count", "initial": 5}},
}
FORMATS = ["torchscript", "onnx", "tensorrt"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    models = {f"lstm_{form}": LSTM | {"format": form} for form in FORMATS}
    models |= {f"growing_{form}": GROWING | {"format": form} for form in FORMATS}
    models["hasty"] = LSTM | {"format": "onnx", "sequences": {"idle_timeout": 0.2}, "batching": False}
    spec = write_spec(tmp_path_factory.mktemp("state"), models=models, dims=DIMS)
    return triton_builder.build(spec, server="embedded")


def send(client, model, chunk, position):
    return torch.tensor(client.infer(model, 1, {"x": chunk.numpy()}, ["y"], position)["y"])


def test_fixed_states_are_merged_and_growing_ones_never(built):
    reports = {model.name: model for model in built.models}
    assert {model.level for model in built.models} == {"served"}
    for form in FORMATS:
        assert reports[f"lstm_{form}"].served.largest_merged_batch > 1
        assert reports[f"growing_{form}"].max_batch_size == 1
    config = config_of(built.repository / "lstm_onnx")
    assert ([one.name for one in (*config.input, *config.output)], list(config.model_warmup)) == (["x", "y"], [])
    assert [len(state.initial_state) for state in config.sequence_batching.state] == [1, 1]


@pytest.mark.parametrize("form", FORMATS)
def test_three_interleaved_streams_match_pytorch(client, form, tmp_path):
    model, streams = save_weights(tmp_path, "Recurrent"), [torch.randn(1, 3 * count, 8) for count in (9, 5, 7)]
    queues = [list(zip(one.split(3, 1), new_sequence(one.shape[1] // 3), strict=True)) for one in streams]
    answers = [[], [], []]
    with ThreadPoolExecutor(3) as pool:
        for turn in range(12):  # each stream starts two turns after the one before
            due = {n: queue[turn - 2 * n] for n, queue in enumerate(queues) if 0 <= turn - 2 * n < len(queue)}
            for n, got in zip(due, pool.map(lambda one: send(client, f"lstm_{form}", *one), due.values()), strict=True):
                answers[n].append(got)
    for stream, got in zip(streams, answers, strict=True):
        want = model(stream, model.start, torch.zeros(2, 1, 5))[0]
        assert torch.allclose(torch.cat(got, 1), want, atol=1e-5)


@pytest.mark.parametrize("form", FORMATS)
def test_a_state_grows_from_nothing(server, form, tmp_path):
    model, memory, count = save_weights(tmp_path, "Remembering"), torch.zeros(1, 0, 8), torch.tensor([5])
    with contextlib.closing(HttpClient(Endpoint(server.http_url, 60))) as client:
        for length, position in zip([1, 4, 2, 6], new_sequence(4), strict=True):
            want, memory, count = model(chunk := torch.randn(1, length, 8), memory, count)
            assert torch.allclose(send(client, f"growing_{form}", chunk, position), want, atol=1e-5)


@pytest.mark.parametrize("model", ["lstm_onnx", "lstm_torchscript"])
def test_a_chunk_of_a_sequence_that_never_started_fails_alone(client, model):
    chunk, positions = torch.randn(1, 3, 8), new_sequence(3)
    expected = [send(client, model, chunk, position) for position in new_sequence(3)]
    for position, want in zip(positions, expected, strict=True):
        assert torch.allclose(send(client, model, chunk, position), want, atol=1e-6)
        with pytest.raises(RequestFailed, match="must specify the START flag"):
            send(client, model, chunk, Position(7))


def test_a_silent_sequence_is_dropped(client):
    first, second, _ = new_sequence(3)
    send(client, "hasty", torch.randn(1, 3, 8), first)
    time.sleep(1)
    with pytest.raises(RequestFailed, match="must specify the START flag"):
        send(client, "hasty", torch.randn(1, 3, 8), second)


@pytest.mark.parametrize(
    "options", [{"concurrency": [3]}, {"request_rate": [100], "mixed": True}, {"dims": {"seq": [5]}}]
)
def test_bench_drives_sequences_and_checks_their_answers(built, server, options):
    models = ["lstm_torchscript"] + ([] if "dims" in options else ["growing_onnx"])
    report = triton_builder.bench(
        built.repository, models=models, url=server.grpc_url, window=0.1, max_seconds=0.5, **options
    )
    assert report.failures == []
    assert all(result.checked and not result.wrong for result in report.results)


def test_tune_drives_sequences(built):
    spec, options = built.repository.with_name("builder.yaml"), {"window": 0.1, "time_limit": 0.1, "server": "embedded"}
    (tuned,) = triton_builder.tune(spec, models="lstm_onnx", **options).models
    assert (tuned.winner, tuned.candidates[0].result.wrong, tuned.candidates[0].result.checked > 0) == (0, 0, True)


def test_a_deployed_model_keeps_its_initial_state(built, tmp_path):
    triton_builder.deploy(built.repository, tmp_path / "live", target="cpu")
    (state,) = [one for one in config_of(tmp_path / "live/lstm_onnx").sequence_batching.state if one.input_name == "h"]
    saved = np.fromfile(tmp_path / "live/lstm_onnx/initial_state" / state.initial_state[0].data_file, np.float32)
    assert np.array_equal(saved, save_weights(tmp_path, "Recurrent").start.detach().flatten())


def test_an_onnx_file_gets_state(tmp_path):
    model, example = (
        save_weights(tmp_path, "Remembering"),
        (torch.randn(2, 3, 8), torch.randn(2, 4, 8), torch.arange(2)),
    )
    axes = {"x": {0: "batch", 1: "seq"}, "memory": {0: "batch", 1: "past"}, "count": {0: "batch"}}
    names = {"input_names": list(axes), "output_names": GROWING["outputs"]}
    torch.onnx.export(model, example, tmp_path / "net.onnx", dynamo=False, dynamic_axes=axes, **names)
    keys = GROWING | {"source": "net", "format": "onnx"}
    spec = {"sources": {"net": {"checkpoint": "net.onnx"}}, "dims": DIMS, "models": {"m": keys}}
    (tmp_path / "builder.yaml").write_text(json.dumps(spec))
    assert any("a long sequence" in check.why for check in export(tmp_path / "builder.yaml").record.checks)


def test_a_drift_is_refused_although_each_request_is_right(tmp_path):
    inputs = {"x": {"dtype": "float32", "shape": ["batch", 8], "range": [0.5, 1]}}
    inputs["total"] = inputs["x"] | {"range": [0, 100]}
    model = {"inputs": inputs, "outputs": ["y", "sum"], "state": {"total": {"next": "sum", "initial": 64}}}
    with pytest.raises(CheckError, match=r"drifts from PyTorch in a long sequence: at request \d\d"):
        export(write_spec(tmp_path, "Accumulating", {"m": model | {"precision": "bf16"}}, dims=DIMS))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"state": {"hh": "a"}}, "there is no input 'hh'; did you mean 'h'"),
        ({"state": {"h": "z"}}, "there is no output 'z'"),
        ({"state": {"h": "a", "c": "a"}}, "an output of its own"),
        ({"state": {}, "config": {"sequence_batching": {}}}, "would not carry the state"),
        ({"state": {}, "sequences": {"max_live": 3}}, "this needs 'state'"),
        ({"format": "aoti"}, "no sequences on an aoti package"),
        ({"dims": {"batch": {"min": 2}}}, "must start at 1"),
        (GROWING | {"batch_axis": {}, "dims": {"past": {"min": 4}}}, "must start at 0 or 1"),
    ],
)
def test_a_state_that_would_not_be_carried_is_refused(tmp_path, keys, said):
    with pytest.raises(InputError, match=said):
        load_project(write_spec(tmp_path, models={"m": LSTM | keys}, dims=DIMS))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"state": {"h": "y"}}, "cannot be the next value of 'h'"),
        ({"state": {"h": {"next": "a", "initial": "lstm.bias_ih_l0"}}}, r"does not fit \[2, 1, 5\]"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(tmp_path, keys, said):
    with pytest.raises(InputError, match=said):
        export(write_spec(tmp_path, models={"m": LSTM | keys}, dims=DIMS))


def test_lint_finds_nothing(built):
    assert triton_builder.lint(built.repository).findings == []
