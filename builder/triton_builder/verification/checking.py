"""Runs a reloaded artifact on suites of cases, and has the results decided."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence

from triton_builder.core.cases import Arrays, Case, at_least_1d
from triton_builder.core.contract import Sizes, describe
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Excuse
from triton_builder.core.runner import Runner
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.system.large_arrays import release_pages
from triton_builder.verification.cases.suites import Rollout, Suite
from triton_builder.verification.judging import GROSS_DIVERGENCE, Standard, judge
from triton_builder.verification.verdict import MEANS, Result, Status, Verdict, decide

DRIFT_STEPS = 8
GIVE_EXAMPLES = "Give the model real 'examples' on which it varies, or leave that output out with 'outputs'."


class Rejected(CheckError):
    """An artifact has failed its check, with this result."""

    def __init__(self, message: str, fix: str, result: Result) -> None:
        super().__init__(message, fix, code=result.code)
        self.result = result


class WrongAnswer(Rejected):
    """It has failed one case. This keeps the runners, to find the cause if no other route passes."""

    of_route = False  # the export is wrong in fp32 already

    def __init__(self, runners: Sequence[Runner], result: Result) -> None:
        case = result.case
        values = f", with {case.values}" if case.values else ""
        super().__init__(f"at {describe(case.sizes)}{values}: {result.message}", "", result)
        self.runners = runners
        self.case = case


class NoFp32SetFound(WrongAnswer):
    """The export is right in fp32, and no set of sub-modules in fp32 makes it right in its precision."""


def check(
    runners: Sequence[Runner],
    suites: Sequence[Suite],
    standard: Standard,
    *,
    rollouts: Sequence[Rollout] = (),
    corners: Sequence[Sizes] = (),
    must_vary: Collection[str] = (),
) -> Verdict:
    """Returns the verdict on an artifact that has passed, or raises Rejected."""
    # A plan's profiles share a sequence's requests. Any other runner takes them all.
    teams = [[runner] for runner in runners] if runners[0].profile is None else [runners]
    results = itertools.chain(
        *(results_of(runners, suite, standard) for suite in suites),
        *(_results_of_rollout(team, rollout, standard) for rollout in rollouts for team in teams),
    )
    verdict = decide(results, corners, must_vary)
    failure = verdict.failure
    if failure is None:
        return verdict
    if failure.code == "variety":
        raise Rejected(failure.message, GIVE_EXAMPLES, failure)
    if drifted := next((rollout for rollout in rollouts if rollout.why == failure.case.why), None):
        raise Rejected(failure.message, drifted.fix, failure)
    raise WrongAnswer(runners, failure)


def infer(runners: Sequence[Runner], inputs: Arrays) -> Arrays:
    """Runs the inputs on the first runner that takes their shapes."""
    with reported_as(CheckError, "it fails to run"):
        return next(runner for runner in runners if runner.accepts(inputs)).infer(inputs)


def results_of(runners: Sequence[Runner], suite: Suite, standard: Standard) -> Iterator[Result]:
    for case in suite.cases:
        inputs = at_least_1d(case.inputs)
        accepting = [runner for runner in runners if runner.accepts(inputs)]
        if not accepting:
            yield Result(case, "", "run", "failed", message="no profile covers these shapes")
        for runner in accepting:
            results = _results_of_case(runner, case, standard.for_wholes() if suite.excuse else standard)
            if suite.excuse:
                results = _without_tolerance(results, suite.excuse)
            for result in results:
                if result.code not in MEANS or suite.counts_rows or result.status == "failed":
                    yield dataclasses.replace(result, profile=runner.profile)


def _results_of_case(runner: Runner, case: Case, standard: Standard) -> list[Result]:
    try:
        outputs = infer([runner], at_least_1d(case.inputs))
    except CheckError as error:
        return [Result(case, "", "run", "failed", message=error.message)]
    release_pages()
    return list(judge(case, outputs, standard))


def _without_tolerance(results: Sequence[Result], excuse: Excuse) -> list[Result]:
    """Turns the results of each output that has only missed its tolerance into one that was not compared."""
    missed = {result.output for result in results if result.status == "failed" and result.is_numeric}
    kept = [dataclasses.replace(result, measure=None) for result in results if result.output not in missed]
    wholes = [result for result in results if result.output in missed and result.code in ("error", "elements")]
    return kept + [dataclasses.replace(one, status="not compared", excuse=excuse, measure=None) for one in wholes]


def _results_of_rollout(runners: Sequence[Runner], rollout: Rollout, standard: Standard) -> Iterator[Result]:
    """Yields the first failure, or else the largest error of each output."""
    count = len(rollout.steps)
    carried = at_least_1d(rollout.start)
    worst: dict[str, Result] = {}
    divergences: dict[str, list[float]] = collections.defaultdict(list)  # by output, of each step so far
    for case in rollout.steps:
        inputs = at_least_1d(case.inputs) | carried
        outputs = infer(runners, inputs)
        # One request's rounding says little of what has added up, so each output is judged as a whole.
        for result in judge(case, outputs, standard.for_wholes()):
            if result.code == "divergence":
                result = _over_last_steps(result, divergences[result.output], standard)
            if result.status == "failed":
                place = f"at request {case.step + 1} of {count} ({describe(case.sizes)})"
                message = f"it drifts from PyTorch in {rollout.why}: {place}, {result.message}"
                yield dataclasses.replace(result, case=dataclasses.replace(case, why=rollout.why), message=message)
                return
            if result.code in ("error", "elements"):
                worst[result.output] = max(worst.get(result.output, result), result, key=lambda one: one.value)
        carried = rollout.carry(case.step, inputs, outputs)
    whole = dataclasses.replace(rollout.steps[-1], sizes=rollout.sizes, why=f"{rollout.why}, {count} requests")
    yield from (dataclasses.replace(result, case=whole) for result in worst.values())


def _over_last_steps(result: Result, earlier: list[float], standard: Standard) -> Result:
    """Holds the mean of the last steps to one case's bound, and adds this step to `earlier`.

    A drift stays in the cache. One token can be far off by itself, where the model's activations are huge.
    """
    earlier.append(result.value)
    mean = sum(earlier[-DRIFT_STEPS:]) / DRIFT_STEPS
    bound = GROSS_DIVERGENCE * (standard.criteria[result.output].criteria.divergence or 0)
    message = (
        f"the KL divergence of '{result.output}' averages {mean:.3g} over {DRIFT_STEPS} steps, and may be {bound:g}"
    )
    measure = result.measure and result.measure.model_copy(update={"value": mean, "limit": bound})
    status: Status = "passed" if mean <= bound else "failed"
    return dataclasses.replace(result, status=status, value=mean, limit=bound, message=message, measure=measure)
