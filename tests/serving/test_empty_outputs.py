"""The embedded back ends return an output with no elements, as the native ones do."""

import json

import numpy as np
import pytest

import triton_builder
from helpers import X, ask, run, write_spec

FORMATS = ["torchscript", "onnx"]
NOTHING = -np.ones([1, 4, 8], np.float32)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    models = {form: {"format": form, "inputs": {"x": X | {"shape": [1, "seq", 8]}}} for form in FORMATS}
    return triton_builder.build(write_spec(tmp_path_factory.mktemp("empty"), "Detector", models), server="embedded")


@pytest.mark.parametrize("form", FORMATS)
def test_a_detector_that_finds_nothing(server, form):
    assert ask(server, form, "output", x=NOTHING)[0].shape == (1, 0, 4)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_infer_prints_the_whole_shape(built, server, protocol):
    url = getattr(server, f"{protocol}_url")
    done = run("infer", built.repository, "onnx", f"x={json.dumps(NOTHING.tolist())}", "--url", url)
    assert done.stdout.startswith("output [1, 0, 4]: []")
