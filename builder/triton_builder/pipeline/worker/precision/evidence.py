"""Describes what a lower precision or a tolerance in other terms means for a model that has passed."""

import dataclasses
from contextlib import suppress

from triton_builder.core.cases import SPECIAL, Case, within_limit
from triton_builder.core.errors import InputError, abridge
from triton_builder.core.evidence import Lowering
from triton_builder.pipeline.worker.attempts import Passed
from triton_builder.pipeline.worker.precision.search import kept_modules, lowering_of
from triton_builder.verification.checking import infer
from triton_builder.verification.survey import Survey

LEEWAY = 1.5  # over the worst error of the checks, since a server's kernels round otherwise


def leeway_of(survey: Survey, passed: Passed) -> float | None:
    """A server's answers are judged by their relative error. Under other criteria, the checks show what to expect."""
    if not survey.standard.criteria:
        return None
    ordinary = [check for check in passed.verdict.checks if not check.why.startswith(SPECIAL)]
    if survey.is_judged_on_texts:  # its logits have no bound on this error, so only what a server is sent counts
        recorded = [(case.sizes, case.why) for case in cases_to_record(survey, passed)]
        ordinary = [check for check in ordinary if (check.sizes, check.why) in recorded]
    worst = max((error for check in ordinary for error in check.errors.values()), default=0)
    return max(survey.standard.limit, LEEWAY * worst)


def lowering(survey: Survey, passed: Passed) -> Lowering | None:
    model = survey.reference.model
    is_mixed = model.searches_fp32 or model.is_quantized or (model.kept and model.precision != "fp32")
    if is_mixed and not survey.reference.is_program:
        with suppress(InputError):  # a model that cannot be instrumented has passed all the same
            return lowering_of(survey, kept_modules(passed))
    return None


def precision_details(survey: Survey, passed: Passed, lowered: Lowering | None) -> list[str]:
    details = [f"'{measure.output}': {measure}." for measure in passed.verdict.measures]
    if lowered and survey.reference.model.searches_fp32:
        kept = abridge(lowered.keep_fp32, 6) or "nothing"
        details.append(f"keep_fp32: auto kept {kept}; {lowered.fp32_share:.1%} of the multiply-adds are in fp32.")
    plan = passed.entry.record.plan
    if plan and plan.remainder:
        details.append(f"Beside its layers in 8 bits, the plan computes in {plan.remainder}.")
    if plan and plan.fused_attention is not None:
        details.append(f"The plan has {'a' if plan.fused_attention else 'no'} kernel of fused attention.")
    return details


def cases_to_record(survey: Survey, passed: Passed) -> list[Case]:
    """Returns the cases that validate it on a server.

    A calibrated model rightly misses generated cases, and the user's data is not published. So its server is
    compared with the artifact, which was compared with the original on that data. A decoder's cases that were
    excused are left out.
    """
    missed = passed.verdict.missed_on_noise
    comparable = [case for case in survey.to_record if (case.sizes, case.why) not in missed]
    if comparable and (survey.calibration is None or survey.contract.state):
        return comparable
    cases = (case.served() for case in within_limit(survey.to_record))
    return [dataclasses.replace(case, outputs=infer(passed.runners, case.inputs)) for case in cases]
