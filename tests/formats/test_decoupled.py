"""Python models that stream their answers, call others at once, keep a sequence's state, or take ragged batches."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
import yaml

import triton_builder
from helpers import X, config_of, export, levels, save_weights, write_spec
from triton_builder import CheckError, InputError
from triton_builder.serving.client import Endpoint, GrpcClient, new_sequence
from triton_builder.system.event_loop import wait_for

HEAD = """
import asyncio
import threading

import triton_python_backend_utils as pb_utils


def call(model, x):
    return pb_utils.InferenceRequest(model_name=model, requested_output_names=[], inputs=[pb_utils.Tensor("x", x)])


def response(y):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", y)])


class TritonPythonModel:
"""
CODE = {
    "multiples": """
    def execute(self, requests):
        for request in requests:
            arguments = request.get_response_sender(), request.inputs()[0].as_numpy()
            threading.Thread(target=self.send, args=arguments).start()

    def send(self, sender, x):
        for factor in (1, 2, 3):
            sender.send(response(x * factor))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
""",
    "summed": """
    def execute(self, requests):
        streams = [call("multiples", one.inputs()[0].as_numpy()).exec(decoupled=True) for one in requests]
        return [response(sum(y.as_numpy() for one in each for y in one.output_tensors())) for each in streams]
""",
    "both_signs": """
    async def execute(self, requests):
        return [await self.answer(request.inputs()[0].as_numpy()) for request in requests]

    async def answer(self, x):
        answers = await asyncio.gather(call("m", x).async_exec(), call("m", -x).async_exec())
        return response(sum(one.output_tensors()[0].as_numpy() for one in answers))
""",
    "running_sum": """
    sums = {}

    def execute(self, requests):
        return [self.answer(request, request.correlation_id()) for request in requests]

    def answer(self, request, key):
        self.sums[key] = request.inputs()[0].as_numpy() + (0 if request.flags() & 1 else self.sums[key])
        return response(self.sums[key])
""",
}
KEYS = {
    "multiples": {"decoupled": True},
    "summed": {"calls": ["multiples"]},
    "both_signs": {"calls": ["m"]},
    "running_sum": {"config": {"sequence_batching": {"oldest": {"max_candidate_sequences": 8}}}},
}


def write_project(folder, **changes):
    spec = write_spec(folder, models={"m": {"format": "onnx"}})
    document = yaml.safe_load(spec.read_text())
    for name, code in CODE.items():
        (folder / f"{name}.py").write_text(HEAD + code)
        model = {"format": "python", "code": f"{name}.py", "inputs": {"x": X}, "outputs": {"y": {"dtype": "float32"}}}
        document["models"][name] = model | changes.get(name, KEYS[name])
    spec.write_text(yaml.safe_dump(document, sort_keys=False))
    return spec


def test_each_is_validated_and_answers_on_triton(tmp_path):
    report, x = triton_builder.build(write_project(tmp_path), server="embedded"), torch.randn(1, 4, 8)
    assert levels(report) == dict.fromkeys(["m", *CODE], "served")
    assert config_of(report.repository / "multiples").model_transaction_policy.decoupled
    plain, inputs = save_weights(tmp_path, "Plain"), {"x": x.numpy()}
    with (
        triton_builder.serve(report.repository, server="embedded") as server,
        contextlib.closing(GrpcClient(Endpoint(server.grpc_url, 60))) as client,
    ):
        streamed = dataclasses.replace(client.request("multiples", 1, inputs, ["y"], {}), decoupled=True)
        assert np.allclose([one.as_numpy("y") for one in wait_for(client.send(streamed))], [x, 2 * x, 3 * x])
        assert np.allclose(client.infer("summed", 1, inputs, ["y"])["y"], 6 * x)
        assert np.allclose(
            client.infer("both_signs", 1, inputs, ["y"])["y"], (plain(x) + plain(-x)).detach(), atol=1e-5
        )
        assert np.allclose(
            [client.infer("running_sum", 1, inputs, ["y"], at)["y"] for at in new_sequence(2)], [x, 2 * x]
        )


@pytest.mark.parametrize(
    ("name", "keys", "said"),
    [
        ("multiples", {}, "it sends 3 responses to one request"),
        ("both_signs", {"calls": ["m"], "decoupled": True}, "a decoupled model's execute must return None"),
    ],
)
def test_a_wrong_transaction_policy_is_refused(tmp_path, name, keys, said):
    with pytest.raises(InputError, match=said):
        export(write_project(tmp_path, **{name: keys}), name)


RAGGED = """
    def execute(self, requests):
        xs = [request.inputs()[0].as_numpy() for request in requests]
        time.sleep(0.02)  # so that the next requests queue up
        return [response(x.sum(1) / {length}) for x in xs]
"""


@pytest.mark.parametrize(("length", "is_right"), [("x.shape[1]", True), ("max(one.shape[1] for one in xs)", False)])
def test_a_ragged_model_is_validated_with_mixed_lengths(tmp_path, length, is_right):
    spec = write_project(tmp_path, multiples={"batching": {"ragged": True}})
    (tmp_path / "multiples.py").write_text("import time" + HEAD + RAGGED.format(length=length))
    with contextlib.nullcontext() if is_right else pytest.raises(CheckError, match="under concurrent requests"):
        report = triton_builder.build(spec, only=["multiples"], server="embedded")
        assert config_of(report.repository / "multiples").input[0].allow_ragged_batch
