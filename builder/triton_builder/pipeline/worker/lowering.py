"""Finds what must stay in fp32 for an attempt to pass at a lower precision."""

import dataclasses
import fnmatch
import glob
import logging
from collections.abc import Sequence

from triton_builder.core.cases import Case
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Lowering
from triton_builder.pipeline.worker.attempts import Attempt, Attempts, Passed
from triton_builder.pipeline.worker.hints import Hint
from triton_builder.sources.eager.precision import sub_modules
from triton_builder.verification import islands
from triton_builder.verification.artifact import BeyondIslands, WrongAnswer
from triton_builder.verification.compare import Mismatch
from triton_builder.verification.sensitivity import Sensitivity, sensitivity_of
from triton_builder.verification.survey import Survey

log = logging.getLogger(__name__)

MOST_ROUNDS = 8
WIDE_MARGIN, NARROW_MARGIN = 0.85, 0.97  # a round aims at this share of the limit


def run_lowered(attempts: Attempts, attempt: Attempt, hint: Hint) -> Passed:
    model = attempt.request.model
    if model.searches_fp32:
        return _searched(attempts, attempt, hint)
    try:
        return attempts.run(attempt)
    except CheckError as error:
        if not (model.kept and model.precision in ("fp16", "bf16") and _mismatch_behind(error)):
            raise
        try:  # a result that does not fit the lower precision must not be cast down
            return attempts.run(attempt.with_request(dataclasses.replace(attempt.request, wide_results=True)))
        except CheckError:
            raise error from error.__cause__


def _searched(attempts: Attempts, attempt: Attempt, hint: Hint) -> Passed:
    """Each failure adds the sub-modules that should mend it, as an instrumented run on its case ranks them."""
    survey, kept, wide = attempts.survey, hint.keep_fp32, hint.wide_results and not attempt.request.model.is_quantized
    rounds = iter(range(MOST_ROUNDS - 1))
    # A calibrated round needs no export, so it may take small steps, unless a share of rows is all that it measures.
    margin = NARROW_MARGIN if survey.is_calibrated and not survey.tolerance.counts_rows else WIDE_MARGIN
    while True:
        request = attempt.request.with_settings(keep_fp32=[glob.escape(name) for name in kept])
        request = dataclasses.replace(request, wide_results=wide and bool(kept), is_searched=True)
        try:
            return attempts.run(attempt.with_request(request))
        except CheckError as error:
            if (mismatch := _mismatch_behind(error)) is None:
                if not request.wide_results:
                    raise
                wide = False  # some operation refuses mixed dtypes
                continue
            log.debug("with %s in fp32: %s", kept, error)
            case = error.case if isinstance(error, WrongAnswer) else survey.example
            if isinstance(error, WrongAnswer) and error.of_route:
                raise
        attempts.require_right_in_fp32(attempt, case)
        log.info("%s: ranking its layers", survey.reference.name)
        more = islands.with_more(kept, _sensitivity(survey, case), mismatch.excess or 1, margin)
        if more is None or next(rounds, None) is None:
            raise BeyondIslands([], case, mismatch)
        kept = more


def _mismatch_behind(error: CheckError) -> Mismatch | None:
    """Returns the mismatch that an error reports, if a higher precision could mend it."""
    cause = error.mismatch if isinstance(error, WrongAnswer) else error.__cause__
    return cause if isinstance(cause, Mismatch) and cause.excess else None


def _sensitivity(survey: Survey, case: Case) -> Sensitivity:
    return sensitivity_of(survey.call, survey.reference.model, case.inputs, survey.reference.device)


def kept_modules(passed: Passed) -> list[str]:
    request = passed.attempt.request
    names = sub_modules(request.call.module)
    return [name for pattern in request.model.kept for name in fnmatch.filter(names, pattern)]


def lowering_of(survey: Survey, kept: Sequence[str]) -> Lowering:
    found = _sensitivity(survey, (survey.held_out or [survey.example])[0])
    share = round(islands.fp32_share(kept, found), 4)
    return Lowering(keep_fp32=list(kept), fp32_share=share, layer_errors=islands.layer_errors(found))
