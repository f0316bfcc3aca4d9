"""Optional inputs, and requests of different lengths that merge by padding."""

import contextlib
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import yaml

import triton_builder
from helpers import config_of
from inline_models import SIGNAL, build, write
from triton_builder.core.errors import CheckError, InputError
from triton_builder.formats import load_project
from triton_builder.serving.client import Endpoint, GrpcClient, RequestFailed

IDS = {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 199999]}
MASK = {"dtype": "int64", "shape": ["batch", "seq"], "mask": "attention"}
GAIN = {"dtype": "float32", "shape": ["batch"]}
LENGTHS = {"dtype": "int64", "shape": ["batch"], "range": [1, "seq"]}
INPUTS = {"ids": IDS, "mask": MASK | {"default": 1}, "gain": GAIN | {"default": 0.5}}
POOLED = (
    "hidden = self.fc(self.embed(ids)) * mask[..., None]",
    "mean = hidden.sum(1) / mask.sum(1, keepdim=True).clamp(min=1)",
    "return hidden + mean[:, None], mean * gain[:, None], hidden[:, 1::2], mean.argmax(1)",
)
OUTPUTS = ["tokens", "mean", "odd", "best"]
DIMS = {"batch": {"max": 8}, "seq": {"min": 4, "opt": 8, "max": 12}}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    keys = {"outputs": OUTPUTS, "labels": {"mean": list("abcd")}, "dims": DIMS}
    file = write(folder, INPUTS, *POOLED, format="onnx", batching={"pad": "seq", "max_queue_delay_us": 300_000}, **keys)
    spec = yaml.safe_load(file.read_text())
    padded = spec["models"]["m"]
    spec["models"]["alone"] = padded | {"format": "torchscript", "batching": False}
    spec["models"]["plan"] = padded | {"format": "tensorrt", "batching": {"pad": "seq"}}
    with (folder / "model.py").open("a") as code:
        code.write("    def count(self, x, lengths):\n")
        code.write(
            "        return ((torch.arange(x.shape[1])[None] < lengths[:, None]) * (1 + 0 * x[..., 0])).sum(1)\n"
        )
    counted = {"method": "count", "inputs": SIGNAL | {"lengths": LENGTHS | {"default": "seq"}}}
    spec["models"]["counted"] = {key: padded[key] for key in ("source", "format", "batching")} | counted
    spec["ensembles"] = {"chain": ["plan"]}
    file.write_text(yaml.safe_dump(spec, sort_keys=False))
    return triton_builder.build(file, target="cpu", server="embedded")


@pytest.fixture(scope="module")
def expected(built):
    module = runpy.run_path(str(built.repository.parent / "model.py"))["Net"]()

    def answer(ids, mask=None, gain=0.5):
        ids = torch.tensor(ids)
        mask = torch.ones_like(ids) if mask is None else torch.tensor(mask)
        with torch.no_grad():
            return [one.numpy() for one in module(ids, mask, torch.full([len(ids)], gain))]

    return answer


def ids_of(length, rows=1):
    return np.random.default_rng(length).integers(0, 1000, [rows, length])


def require_close(got, want):
    for name, array in zip(OUTPUTS, want, strict=True):
        np.testing.assert_allclose(got[name].reshape(array.shape), array, atol=1e-5)


@pytest.mark.parametrize("model", ["m", "alone", "plan"])
def test_an_input_that_is_left_out_gets_its_default(client, expected, model):
    ids, mask = ids_of(5, rows=2), np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    require_close(client.infer(model, 1, {"ids": ids}, OUTPUTS), expected(ids))
    require_close(client.infer(model, 1, {"ids": ids, "mask": mask}, OUTPUTS), expected(ids, mask))


def test_requests_of_different_lengths_run_as_one_batch(client, expected):
    requests, before = [ids_of(7), ids_of(9, rows=2), ids_of(12)], client.executions("m.onnx", 1)
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda ids: client.infer("m", 1, {"ids": ids}, OUTPUTS), requests))
    for ids, answer in zip(requests, answers, strict=True):
        require_close(answer, expected(ids))
    assert client.executions("m.onnx", 1)[4] == before.get(4, 0) + 1


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({"ids": ids_of(3), "mask": np.ones([1, 3], int)}, "seq is 3, and must be from 4 to 12"),
        ({"ids": ids_of(6), "mask": np.ones([1, 5], int)}, "where the request's other axes make it"),
        ({"mask": np.ones([1, 9], int), "gain": np.ones([1, 1], "float32")}, "'ids' is required|expected .* inputs"),
        ({"ids": ids_of(8) + 200000, "mask": np.ones([1, 8], int)}, "ids"),
    ],
)
def test_a_bad_request_is_refused_and_its_neighbour_answered(client, expected, inputs, said):
    good = {"ids": ids_of(9), "mask": np.ones([1, 9], int)}
    with ThreadPoolExecutor(2) as pool:
        bad, neighbour = (pool.submit(client.infer, "m", 1, one, OUTPUTS) for one in (inputs, good))
    require_close(neighbour.result(), expected(good["ids"]))
    with pytest.raises(RequestFailed, match=said):
        bad.result()


def test_the_front_has_the_labels_and_the_queue(built):
    front, inner = config_of(built.repository / "m"), config_of(built.repository / "m.onnx")
    assert (built.repository / "m" / front.output[1].label_filename).read_text().split() == list("abcd")
    assert (front.dynamic_batching.max_queue_delay_microseconds, inner.HasField("dynamic_batching")) == (300_000, False)
    assert triton_builder.lint(built.repository).findings == []


def test_a_deployed_front_calls_the_version_that_it_was_built_with(built, expected, tmp_path):
    triton_builder.deploy(built.repository, tmp_path, target="cpu")
    assert config_of(tmp_path / "m").parameters["called_versions"].string_value == '{"m.onnx": 1}'
    with (
        triton_builder.serve(tmp_path, server="embedded") as server,
        contextlib.closing(GrpcClient(Endpoint(server.grpc_url, 60))) as client,
    ):
        require_close(client.infer("m", 1, {"ids": ids_of(6)}, OUTPUTS), expected(ids_of(6)))


@pytest.mark.parametrize(
    "line",
    [
        "return self.fc(x).mean(1)",
        "return x.amax(1)",  # right unless all of a sequence is negative
        "return self.fc(x)[:, -1]",
        "return x.flip(1)",
    ],
)
def test_padding_that_changes_an_answer_fails_the_build(tmp_path, line):
    with pytest.raises(CheckError, match="padding changes the answer in PyTorch"):
        build(tmp_path, SIGNAL, line, batching={"pad": "seq"})


@pytest.mark.parametrize(
    ("line", "axis"),
    [("return x[:, 2::3]", "seq // 3"), ("return x[:, ::4]", "(seq + 3) // 4"), ("return x[:, 3:]", "seq - 3")],
)
def test_an_output_is_cut_by_its_stride(tmp_path, line, axis):
    entry, _ = build(tmp_path, SIGNAL, line, batching={"pad": "seq"})
    assert entry.record.contract.outputs[0].shape[1] == axis


def test_an_output_that_no_formula_cuts_fails_the_build(tmp_path):
    with pytest.raises(CheckError, match="padding cannot be cut off again"):
        build(tmp_path, SIGNAL, "return x.repeat(1, x.shape[1], 1)", batching={"pad": "seq"})


def test_a_fault_at_full_length_and_some_sizes_fails_the_build(tmp_path):
    """With an odd length, the last pair's second half is the first frame alone and a zero when padded."""
    lines = (
        "kept = (torch.arange(x.shape[1])[None] < lengths[:, None])[:, ::2, None]",
        "return ((x + torch.cat([x[:, 1:], x[:, :1]], 1))[:, ::2] * kept).sum(1)",
    )
    dims = {"batch": {"max": 2}, "seq": {"min": 200, "opt": 220, "max": 240}}
    with pytest.raises(CheckError, match="padding changes the answer in PyTorch"):
        build(tmp_path, SIGNAL | {"lengths": LENGTHS}, *lines, batching={"pad": "seq"}, dims=dims)


def test_a_length_beyond_its_request_never_sees_the_padding(client):
    def ask(length, **more):
        return client.infer("counted", 1, {"x": np.ones([1, length, 4], "float32"), **more}, ["output"])[
            "output"
        ].item()

    with ThreadPoolExecutor(2) as pool:
        asked = [pool.submit(ask, 8, lengths=np.array([[11]])), pool.submit(ask, 12, lengths=np.array([[10]]))]
    assert [*(one.result() for one in asked), ask(7)] == [8, 10, 7]


def test_the_value_to_pad_with_is_the_users(tmp_path):
    inputs = {"x": SIGNAL["x"] | {"range": [-5, 5], "pad_with": -np.inf}}
    entry, _ = build(tmp_path, inputs, "return x.amax(1)", batching={"pad": "seq"})
    assert entry.record.unbatchable is None


def test_rows_that_meet_cannot_be_padded(tmp_path):
    with pytest.raises(CheckError, match="requests cannot merge, since a row's answer depends"):
        build(tmp_path, SIGNAL, "return x - x.mean(0)", batching={"pad": "seq"})


def test_a_default_needs_an_input_that_tells_its_shape(tmp_path):
    with pytest.raises(InputError, match="'mask' cannot be filled in or padded"):
        build(tmp_path, {"gain": GAIN, "mask": INPUTS["mask"]}, "return mask * gain[:, None]")


@pytest.mark.parametrize(
    ("inputs", "keys", "said"),
    [
        ({"ids": IDS | {"default": 0}}, {}, "every input has a default"),
        (INPUTS | {"mask": MASK | {"default": 0.5}}, {}, "default 0.5 does not fit int64"),
        (INPUTS | {"ids": IDS | {"pad_with": 1}}, {}, "'pad_with' needs batching.pad"),
        (INPUTS | {"mask": MASK | {"default": "sq"}}, {}, "no shape has 'sq'"),
        (INPUTS | {"mask": MASK | {"default": [1]}}, {}, "expected a number"),
        (INPUTS, {"batching": {"pad": "sq"}}, "not 'sq'"),
        (INPUTS, {"batching": {"pad": "batch"}}, "other than the batch"),
        (INPUTS, {"batching": {"pad": "seq", "dynamic": False}}, "needs 'enabled' and 'dynamic'"),
        (INPUTS, {"state": {"ids": "output"}}, "does not go with state"),
    ],
)
def test_a_wrong_spec(tmp_path, inputs, keys, said):
    with pytest.raises(InputError, match=said):
        load_project(write(tmp_path, inputs, "return ids", **keys))
