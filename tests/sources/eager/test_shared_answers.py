import numpy as np

from helpers import write_spec
from triton_builder.formats import load_project
from triton_builder.sources.eager.shared_answers import SharedAnswers


def test_only_another_export_of_the_same_call_gets_an_answer_and_only_once(tmp_path):
    models = {"first": {}, "half": {"precision": "fp16"}, "other": {"module": "fc"}}
    shared = SharedAnswers(load_project(write_spec(tmp_path, models=models)), "cpu")
    inputs, outputs = {"x": np.ones([1, 4, 8], "float32")}, {"y": np.zeros(1)}
    shared.offer("first", inputs, outputs)
    assert [shared.take(name, inputs) for name in ("first", "other")] == [None, None]
    assert shared.take("half", {"x": 2 * inputs["x"]}) is None
    assert [shared.take("half", inputs), shared.take("half", inputs)] == [outputs, None]
