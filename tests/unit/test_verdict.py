"""The rules by which results become a verdict."""

import contextlib

import numpy as np
import pytest

from triton_builder.core.cases import Case
from triton_builder.core.runner import Runner
from triton_builder.spec.criteria import Criteria
from triton_builder.verification.cases.suites import Rollout
from triton_builder.verification.checking import Rejected, check
from triton_builder.verification.judging import Standard, judge
from triton_builder.verification.measures.criteria import criteria_by_output
from triton_builder.verification.verdict import Result, decide

SMALL, LARGE = {"batch": 1}, {"batch": 4}


def case(sizes, value=1.0):
    rows = np.ones((sizes["batch"], 3))
    return Case(sizes, {"x": rows}, {"y": rows * value}, "a case")


def result(status="passed", sizes=SMALL, answer=1.0, output="y", **more):
    return Result(case(sizes, answer), output, "error", status, **more)


def test_the_first_failure_decides_and_nothing_more_is_run():
    failure = result("failed")
    results = iter([result(), failure, result()])
    assert decide(results).failure is failure
    assert len(list(results)) == 1


def test_each_pass_is_recorded_with_its_error():
    verdict = decide([result(value=1e-4), result(sizes=LARGE, value=2e-4)])
    assert verdict.failure is None
    assert [(check.sizes, check.errors) for check in verdict.checks] == [(SMALL, {"y": 1e-4}), (LARGE, {"y": 2e-4})]


def test_an_excuse_is_recorded_with_its_bound_and_printed():
    verdict = decide([result(), result("excused", value=0.3, limit=0.5, excuse="rounding")])
    assert [(one.output, one.excuse, one.error, one.bound) for one in verdict.left_out] == [("y", "rounding", 0.3, 0.5)]
    assert len(verdict.checks) == len(verdict.notes) == 1


@pytest.mark.parametrize("status", ["excused", "not compared"])
def test_a_corner_needs_a_pass(status):
    assert decide([result(), result(status, LARGE)], [SMALL, LARGE]).failure.code == "corner"
    assert decide([result(), result(status, LARGE), result(sizes=LARGE)], [SMALL, LARGE]).failure is None


def test_each_output_needs_its_own_pass_at_a_corner():
    failure = decide([result(), result("excused", output="z")], [SMALL]).failure
    assert (failure.code, failure.output) == ("corner", "z")


def test_answers_that_are_all_alike_prove_nothing():
    alike = [result(), result(sizes=LARGE, answer=1 + 1e-6)]
    assert decide(alike, must_vary=["y"]).failure.code == "variety"
    assert decide([*alike, result("excused", answer=2.0)], must_vary=["y"]).failure.code == "variety"
    assert decide([*alike, result(answer=2.0)], must_vary=["y"]).failure is None
    assert decide(alike).failure is None


def verdict_by_top_1(answer, logits, folder):
    cases = [Case({"batch": len(rows)}, {}, {"y": rows}) for rows in np.split(logits, 10)]
    criteria = criteria_by_output({"y": Criteria(top_k=1, agreement=0.95)}, cases, 0.05, folder)
    standard = Standard(0.05, criteria=criteria)
    return decide(one for case in cases for one in judge(case, {"y": answer(case.outputs["y"])}, standard))


def test_an_agreement_is_decided_over_all_rows(tmp_path):
    logits = 20 + np.random.default_rng(0).normal(size=(200, 5))
    first = logits[0, 0]
    verdict = verdict_by_top_1(lambda rows: np.where(rows[:, :1] == first, 40 - rows, rows), logits, tmp_path)
    assert [(measure.kind, measure.value) for measure in verdict.measures] == [("top_k", 0.995)]


def test_constant_logits_agree_with_nothing(tmp_path):
    logits = 20 + np.random.default_rng(0).normal(size=(200, 5))
    failure = verdict_by_top_1(lambda rows: np.full_like(rows, 20), logits, tmp_path).failure
    assert (failure.code, failure.value) == ("top_k", 0)


@pytest.mark.parametrize(
    ("shifts", "failure"),
    [
        ([0.1, 0.1, 0.1], None),
        ([0.0, 0.0, 0.9], None),  # one row is beyond the limit, and the mean is not
        ([0.9, 0.9, 0.9], "over 3 cases"),
        ([0.0] * 99 + [5.0], "must be at most 1"),  # the mean is within the limit, and one row is far beyond it
    ],
)
def test_a_divergence_holds_as_a_mean_and_grossly_for_each_case(tmp_path, shifts, failure):
    even = Case(SMALL, {}, {"y": np.zeros([1, 2])})
    standard = Standard(0.05, criteria=criteria_by_output({"y": Criteria(divergence=0.05)}, [even], 0.05, tmp_path))
    answers = ({"y": np.array([[100 + shift, 100]])} for shift in shifts)  # an offset changes no probability
    verdict = decide(one for answer in answers for one in judge(even, answer, standard))
    assert failure in verdict.failure.message if failure else verdict.failure is None


@pytest.mark.parametrize(("wrong_steps", "drifts"), [({3}, False), (set(range(3, 12)), True)])
def test_a_divergence_is_a_drift_once_it_lasts(tmp_path, wrong_steps, drifts):
    class Decoder(Runner):
        def infer(self, inputs):
            return {"y": np.array([[6.0 if inputs["step"].item() in wrong_steps else 0.0, 0.0]])}

    steps = [Case(SMALL, {"step": np.array([step])}, {"y": np.zeros([1, 2])}, step=step) for step in range(12)]
    standard = Standard(0.05, criteria=criteria_by_output({"y": Criteria(divergence=0.05)}, steps, 0.05, tmp_path))
    rollout = Rollout("a text", SMALL, {}, steps, lambda *_: {}, "")
    with pytest.raises(Rejected, match="it drifts") if drifts else contextlib.nullcontext():
        assert check([Decoder()], [], standard, rollouts=[rollout]).checks
