"""The search, on made-up measurements."""

import math
import time
from types import SimpleNamespace

from helpers import X
from triton_builder.performance.tuning.results import Candidate
from triton_builder.performance.tuning.search import Space, search
from triton_builder.spec.schema import Model

MODEL = Model(source="net", format="torchscript", inputs={"x": X})


def searched(speed, model=MODEL, budget=math.inf, deadline=math.inf, **space):
    """`speed` gives a throughput and a latency, or None for a candidate that is wrong."""

    def run(settings):
        if (figures := speed(settings)) is None:
            return Candidate(settings=settings, outcome="refused")
        result = SimpleNamespace(throughput=figures[0], latency=lambda _: figures[1])
        outcome = "over budget" if figures[1] > budget else "measured"
        return Candidate.model_construct(settings=settings, outcome=outcome, result=result)

    trials = SimpleNamespace(name="m", run=run, largest_batch=4, percentile="p95")
    defaults = {"on_gpu": False, "from_onnx": False, "concurrency": 8, "formats": (), "precisions": ()}
    tuned = search(Space(model, **defaults | space), trials, deadline)
    return tuned, None if tuned.winner is None else tuned.candidates[tuned.winner].settings


def speed(settings):
    delay = settings.get("batching", {}).get("max_queue_delay_us", 100)
    if settings.get("precision") == "int8":
        return None
    return (1 + (settings.get("format") == "onnx")) * (1000 + delay), delay


def test_gains_add_up_and_a_wrong_candidate_never_wins():
    tuned, winner = searched(speed)
    assert winner == {"format": "onnx", "batching": {"preferred_sizes": [4], "max_queue_delay_us": 5000}}
    assert [one.label for one in tuned.candidates if one.outcome == "refused"] == [
        "format=onnx, precision=int8, keep_fp32=auto"
    ]
    assert len({one.label for one in tuned.candidates}) == len(tuned.candidates)


def test_the_budget_rules_out_the_fastest():
    assert searched(speed, budget=2000)[1]["batching"]["max_queue_delay_us"] == 1000
    assert searched(speed, budget=50)[1] == {"batching": {"max_queue_delay_us": 0}}
    assert searched(speed, budget=-1)[1] is None


def test_noise_does_not_change_a_spec():
    assert searched(lambda settings: (102 if settings else 100, 1))[1] == {}


def test_after_the_deadline_only_the_spec_itself_is_measured():
    tuned, winner = searched(speed, deadline=time.monotonic() - 1)
    assert (len(tuned.candidates), tuned.finished, winner) == (1, False, {})


def test_a_gpu_gets_plans_and_cuda_graphs():
    _, winner = searched(lambda settings: (1 + len(settings.keys() & {"format", "config"}), 1), on_gpu=True)
    assert winner == {
        "format": "tensorrt",
        "precision": "fp16",
        "keep_fp32": "auto",
        "config": {"optimization": {"cuda": {"graphs": True}}},
    }


def test_plans_in_8_bits_are_tried_only_with_calibration_data():
    def precisions(model):
        tuned, _ = searched(lambda _: (1, 1), model, on_gpu=True, formats=["tensorrt"])
        return {one.settings.get("precision") for one in tuned.candidates}

    assert precisions(MODEL.model_copy(update={"calibration": "data"})) - precisions(MODEL) == {"int8", "fp8"}
