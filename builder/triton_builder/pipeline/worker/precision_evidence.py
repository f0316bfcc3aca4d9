"""Describes what a lower precision or a tolerance in other terms means for a model that has passed."""

import dataclasses
import math
from contextlib import suppress
from typing import Any

from triton_builder.core.cases import SPECIAL, Case, within_limit
from triton_builder.core.errors import InputError, abridge
from triton_builder.pipeline.worker.attempts import Passed
from triton_builder.pipeline.worker.lowering import kept_modules, lowering_of
from triton_builder.verification.artifact import infer
from triton_builder.verification.rounding import note_on
from triton_builder.verification.survey import Survey

LEEWAY = 1.5  # over the worst error of the checks, since a server's kernels round otherwise


def precision_evidence(survey: Survey, passed: Passed) -> tuple[dict[str, Any], list[str]]:
    """Returns fields of the evidence, and notes."""
    model, tolerance, checked = survey.reference.model, survey.tolerance, passed.checked
    fields: dict[str, Any] = {"tolerances": tolerance.same_verdicts, "measures": checked.measures}
    details = fields["details"] = [f"'{measure.output}': {measure}." for measure in checked.measures]
    notes = []
    if tolerance.judges or model.searches_fp32 or model.is_calibrated:
        fields["tolerances"] = tolerance.limit, math.nextafter(tolerance.limit, 1)
    if tolerance.judges:
        errors = (
            error for check in checked.checks if not check.why.startswith(SPECIAL) for error in check.errors.values()
        )
        fields["leeway"] = max(tolerance.limit, LEEWAY * max(errors, default=0))
    if (
        model.searches_fp32 or model.is_quantized or (model.kept and model.precision != "fp32")
    ) and not survey.reference.is_program:
        with suppress(InputError):  # a model that cannot be instrumented has passed all the same
            fields["lowering"] = lowering_of(survey, kept_modules(passed))
    if model.searches_fp32 and (lowering := fields.get("lowering")):
        kept = abridge(lowering.keep_fp32, 6) or "nothing"
        details.append(f"keep_fp32: auto kept {kept}; {lowering.fp32_share:.1%} of the multiply-adds are in fp32.")
    if not survey.is_calibrated:
        return fields, note_on(checked.left_out, model.precision)
    if checked.left_out:
        worst = max(one.error for one in checked.left_out)
        notes.append(
            f"It holds for inputs like its calibration data. Generated values may be clipped: {len(checked.left_out)} "
            f"such cases miss the tolerance, by up to {worst:.2g}. The manifest lists them under left_out."
        )
    return fields, notes


def cases_to_record(survey: Survey, passed: Passed) -> list[Case]:
    """A model calibrated on real data may rightly miss generated cases, so a server must repeat its answers."""
    if survey.held_out is None or survey.contract.state:
        return survey.to_record
    cases = (case.served() for case in within_limit(survey.to_record))
    return [dataclasses.replace(case, outputs=infer(passed.runners, case.inputs)) for case in cases]
