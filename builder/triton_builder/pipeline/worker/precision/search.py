"""Finds what must stay in fp32 for an attempt to pass at a lower precision."""

import dataclasses
import fnmatch
import glob
import logging
import math
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from triton_builder.core.cases import Arrays, Case, at_least_1d
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Lowering
from triton_builder.core.runner import Runner
from triton_builder.formats.request import ExportRequest
from triton_builder.pipeline.worker.attempts import Attempt, Attempts, Passed
from triton_builder.pipeline.worker.hints import Hint
from triton_builder.pipeline.worker.precision import islands
from triton_builder.pipeline.worker.precision.sensitivity import Sensitivity, sensitivity_of
from triton_builder.sources.eager.precision import sub_modules
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.verification.checking import NoFp32SetFound, Rejected, WrongAnswer, infer
from triton_builder.verification.explanations.divergence import eager_taps, sudden_divergence
from triton_builder.verification.judging import NOISE
from triton_builder.verification.survey import Survey
from triton_builder.verification.verdict import Result

log = logging.getLogger(__name__)

MOST_ROUNDS = 12
WIDE_MARGIN, NARROW_MARGIN = 0.85, 0.97  # a round aims at this share of the limit
UNEXPLAINED = 5  # an error so many times the estimate does not come from the rounding of products


def run_lowered(attempts: Attempts, attempt: Attempt, hint: Hint) -> Passed:
    model = attempt.request.model
    passed = _searched(attempts, attempt, hint) if model.searches_fp32 else _as_listed(attempts, attempt)
    return _with_half_remainder(attempts, passed) if attempts.format.builds_plans and model.is_quantized else passed


def _with_half_remainder(attempts: Attempts, passed: Passed) -> Passed:
    """Returns the plan with all but its 8-bit layers in fp16, if that passes too and batches alike."""
    request = dataclasses.replace(passed.attempt.request, half_remainder=True)
    try:
        half = attempts.run(passed.attempt.with_request(request))
    except CheckError as error:
        log.info("%s: its remainder stays in fp32, since in fp16 %s", attempts.survey.reference.name, error.message)
        return passed
    return passed if half.unbatchable and not passed.unbatchable else half


def _as_listed(attempts: Attempts, attempt: Attempt) -> Passed:
    model = attempt.request.model
    try:
        return attempts.run(attempt)
    except Rejected as rejected:
        if not (model.kept and model.precision in ("fp16", "bf16") and _precision_may_mend(rejected)):
            raise
        try:  # a result that does not fit the lower precision must not be cast down
            return attempts.run(attempt.with_request(dataclasses.replace(attempt.request, wide_results=True)))
        except CheckError:
            raise rejected from rejected.__cause__


def _searched(attempts: Attempts, attempt: Attempt, hint: Hint) -> Passed:
    """Each failure adds the sub-modules that should mend it, until the artifact passes."""
    kept = hint.keep_fp32
    wide_results = hint.wide_results and not attempt.request.model.is_quantized
    rounds = 0
    while True:
        rounds += 1
        request = attempt.request.with_settings(keep_fp32=[glob.escape(name) for name in kept])
        request = dataclasses.replace(request, wide_results=wide_results and bool(kept), is_searched=True)
        try:
            return attempts.run(attempt.with_request(request))
        except CheckError as error:
            log.debug("with %s in fp32: %s", kept, error)
            is_of_route = isinstance(error, WrongAnswer) and error.of_route
            if _precision_may_mend(error) and not is_of_route:
                kept = _next_set(attempts, attempt.with_request(request), kept, error, is_last=rounds >= MOST_ROUNDS)
            elif request.wide_results and not is_of_route:
                wide_results = False  # some operation refuses mixed dtypes
            else:
                raise


def _precision_may_mend(error: CheckError) -> TypeGuard[Rejected]:
    return isinstance(error, Rejected) and error.result.excess is not None


def _next_set(
    attempts: Attempts, attempt: Attempt, kept: Sequence[str], error: Rejected, *, is_last: bool
) -> list[str]:
    """Returns what to keep in fp32 after this failure. Raises if the route is at fault, or if there is no more."""
    survey = attempts.survey
    runners, case = (error.runners, error.case) if isinstance(error, WrongAnswer) else ([], survey.example)  # a drift
    attempts.require_right_in_fp32(attempt, case)
    log.info("%s: too far off with %d sub-modules in fp32; looking for more", survey.reference.name, len(kept))
    more = None if is_last else _with_more(survey, attempt.request, kept, case, error.result, runners)
    if more is None:
        raise NoFp32SetFound(runners, dataclasses.replace(error.result, case=case)) from None
    return more


def _with_more(
    survey: Survey, request: ExportRequest, kept: Sequence[str], case: Case, failure: Result, runners: Sequence[Runner]
) -> list[str] | None:
    """Returns a larger set of sub-modules to keep in fp32, or None if there is none that leaves anything lowered."""
    found = _sensitivity(survey, case)
    # A calibrated round needs no export, so it may take small steps, unless a share of rows is all that it measures.
    margin = NARROW_MARGIN if survey.calibration and failure.code != "top_k" else WIDE_MARGIN
    ranked = islands.with_more(kept, found, failure.excess or 1, margin)
    error = math.inf if failure.code == "finite" else failure.value
    is_explained = failure.measure is not None or error <= UNEXPLAINED * islands.estimated_error(kept, found)
    if request.model.is_quantized or (ranked and is_explained):
        return ranked
    culprit = _where_it_breaks(survey, request, case)
    if culprit and (with_culprit := islands.with_culprit(kept, found, culprit)):
        return with_culprit
    if not runners or error == math.inf:
        return ranked
    # A few elements are far off, so the layers whose rounding moves those matter, and not those that blur them all.
    aimed = _sensitivity(survey, case, along=_miss(runners, case, failure.output))
    return islands.with_more(kept, aimed, failure.excess or 1, margin) or ranked


def _miss(runners: Sequence[Runner], case: Case, output: str) -> Arrays:
    """Returns the direction in which an output is off, with its largest errors stressed."""
    got = infer(runners, at_least_1d(case.inputs))[output]
    difference = np.nan_to_num(got.astype(np.float32) - case.outputs[output], posinf=0, neginf=0)
    return {output: (difference / max(np.abs(difference).max(), 1e-30)) ** 3}


def _where_it_breaks(survey: Survey, request: ExportRequest, case: Case) -> str | None:
    """Runs the module in its precision, which shows code without weights and branches that fp32 does not take."""
    device = survey.reference.device
    with reported_as(CheckError, f"it fails in {request.model.precision}"):
        narrow = eager_taps(request.call_in_precision, case.inputs, device)
    return sudden_divergence(narrow, eager_taps(survey.call, case.inputs, device), NOISE[request.model.precision])


def _sensitivity(survey: Survey, case: Case, along: Arrays | None = None) -> Sensitivity:
    return sensitivity_of(survey.call, survey.reference.model, case.inputs, survey.reference.device, along)


def kept_modules(passed: Passed) -> list[str]:
    request = passed.attempt.request
    names = sub_modules(request.call.module)
    return [name for pattern in request.model.kept for name in fnmatch.filter(names, pattern)]


def lowering_of(survey: Survey, kept: Sequence[str]) -> Lowering:
    real = survey.calibration.held_out if survey.calibration else []
    reference = survey.reference
    fewest_rows = {BATCH: reference.dims[BATCH].min} if BATCH in reference.dims else {}  # more change no share
    found = _sensitivity(survey, real[0] if real else reference.example_at(survey.example.sizes | fewest_rows))
    share = round(islands.fp32_share(kept, found), 4)
    return Lowering(keep_fp32=list(kept), fp32_share=share, layer_errors=islands.layer_errors(found))
