"""Says why an artifact is wrong: the dim, the smallest failing size, the sub-module and the line."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from triton_builder.core.cases import SPECIAL, Case
from triton_builder.core.contract import describe
from triton_builder.core.errors import CheckError
from triton_builder.core.runner import Runner
from triton_builder.verification.cases.special_values import RULE_OUT
from triton_builder.verification.cases.suites import Suite
from triton_builder.verification.checking import NoFp32SetFound, WrongAnswer, check, results_of
from triton_builder.verification.explanations.divergence import eager_taps, first_divergence, traced_taps
from triton_builder.verification.judging import Mismatch, compare
from triton_builder.verification.survey import Survey
from triton_builder.verification.traces.frozen import Finding
from triton_builder.verification.traces.observer import first_call, observe, observe_trace
from triton_builder.verification.verdict import decide

log = logging.getLogger(__name__)

FP32_ROUNDING = 1e-5
ENOUGH_SAMPLES = 50
WHAT_FROZE = {"data": "a value of the data", "noise": "a random value", "size": "a size", "size condition": "a size"}
AUTO = "Set keep_fp32: auto, which finds the layers that it hurts."
OUTERMOST = "none; it is in the outermost module's own code"


@dataclass(frozen=True)
class _Cause:
    lines: list[str]
    fix: str
    wrong: WrongAnswer  # the smallest failure that shows it


def explain(survey: Survey, wrong: WrongAnswer) -> tuple[CheckError, Case]:
    """Returns an error that explains a wrong answer, and the smallest case that shows it."""
    precision = "fp32" if wrong.of_route else survey.reference.model.precision
    survey = survey.in_fp32 if wrong.of_route else survey
    cause = _cause(survey, wrong, precision)
    wrong, fix = cause.wrong, cause.fix
    if wrong.case.is_special and precision != "fp32":
        fix += _how_to_accept(survey, wrong)
    if wrong.case.is_special and not re.search("NaN|requests", wrong.case.why):
        fix += f" {RULE_OUT}"
    reference = "its source file" if survey.reference.is_program else "PyTorch"
    headline = f"the {precision} export differs from {reference} {wrong.message}"
    return CheckError("\n  ".join([headline, *cause.lines]), fix, code=wrong.code), wrong.case


def _cause(survey: Survey, wrong: WrongAnswer, precision: str) -> _Cause:
    result = wrong.result
    if is_too_coarse(survey, wrong):
        return _too_coarse(survey, wrong, precision)
    if precision == "fp32" and result.code == "error" and result.value < FP32_ROUNDING:
        lines = ["likely cause: fp32 rounding, since each runtime adds in its own order"]
        return _Cause(lines, "Raise 'tolerance'.", wrong)
    if _is_decided_by_rounding(survey, wrong):
        return _decided_by_rounding(survey, wrong)
    if survey.reference.is_program:
        wrong, lines = _narrow_down(survey, wrong)
        return _Cause(
            lines, "Try another format." if precision == "fp32" else "Try precision: fp32 or keep_fp32.", wrong
        )
    if precision in ("fp16", "bf16") and (cause := _too_narrow(survey, wrong)):
        return cause
    wrong, lines = _narrow_down(survey, wrong)
    if frozen := _frozen_values(survey, wrong.case):
        fix = (
            "Compute with tensors there: drop an int() or .item(), use x.shape[0] for len(x), and torch.where for "
            "a branch. Or make the module scriptable, or narrow the dims and ranges."
        )
        return _Cause(lines + frozen, fix, wrong)
    if precision != "fp32":
        lines.append(f"TorchScript's trace is right, so the likely cause is how this runtime rounds {precision}")
        fix = f"{_more_precision(survey)} For an argmax, which a near tie flips, return the scores instead."
        return _Cause(lines, fix, wrong)
    lines.append("TorchScript's trace is right, so this format converts an operation wrongly")
    return _Cause(lines, "Try another format or opset.", wrong)


def _too_coarse(survey: Survey, wrong: WrongAnswer, precision: str) -> _Cause:
    lines, fix = [f"likely cause: {precision} rounds too coarsely"], _more_precision(survey)
    if survey.standard.criteria and wrong.code == "error":
        lines.append("beside a criterion, the relative error has a limit too, which the tolerance's 'error' sets")
    if survey.calibration and any(wrong.case is case for case in survey.calibration.stretched):
        fix = f"Give 'calibration' samples of such sizes, or narrow the dims.\n{fix}"
    if survey.calibration and survey.calibration.count < ENOUGH_SAMPLES:
        lines.append(f"it was calibrated on only {survey.calibration.count} samples, so it may clip other values")
        fix = f"Give 'calibration' a few hundred real samples.\n{fix}"
    return _Cause(lines, fix, wrong)


def _how_to_accept(survey: Survey, wrong: WrongAnswer) -> str:
    """Names the key that accepts the artifact's largest error on special values, unless some are not even finite."""
    bound = survey.standard.limit
    for case in survey.special:
        while True:
            standard = dataclasses.replace(survey.standard, limit=bound, criteria={}, accepted=None)
            failure = decide(results_of(wrong.runners, Suite([case]), standard)).failure
            if failure is None:
                break
            if not (failure.is_numeric and failure.limit):
                return ""
            bound = float(f"{1.1 * bound * failure.value / failure.limit:.2g}")
    return f"\nTo accept such errors on special values only, set accept_special_error: {bound:g}."


def _is_decided_by_rounding(survey: Survey, wrong: WrongAnswer) -> bool:
    """Whether the case would be excused if its values were special ones. On ordinary values, that proves nothing."""
    if wrong.code == "corner":
        return True
    as_special = Suite([dataclasses.replace(wrong.case, why=SPECIAL)])
    results = results_of(wrong.runners, as_special, dataclasses.replace(survey.standard, accepted=None))
    return any(result.output == wrong.result.output and result.status == "excused" for result in results)


class Unproven(CheckError):
    """Raised for frozen values that passed every check, and may be wrong for other inputs."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        lines = list(dict.fromkeys(f"it froze {WHAT_FROZE[one.kind]} at {one.site}" for one in findings))
        accept = ", ".join(dict.fromkeys(f'"{finding.site.lines[0]}"' for finding in findings))
        super().__init__(
            "\n  ".join(
                ["the export passes the checks, but may be wrong for inputs that they did not try", *lines[:5]]
            ),
            "Compute with tensors there (torch.where for a branch), or make the module scriptable.\n"
            f"If the frozen outcome is right for all your requests, say so with accept_frozen: [{accept}].",
        )


def locate_operator(survey: Survey, error: CheckError) -> str | None:
    """Returns the line of the model that calls the operator which an exporter has refused, if it names one."""
    if survey.reference.is_program or not (named := re.search(r"aten::(\w+)", error.message)):
        return None
    site = first_call(survey.call, survey.example.inputs, survey.reference.device, named[1])
    return f"{named[1]} is called at {site}" if site else None


def is_too_coarse(survey: Survey, error: CheckError) -> bool:
    """Whether the precision is at fault, so that every route would fail alike."""
    is_numeric = isinstance(error, WrongAnswer) and error.result.is_numeric and not error.of_route
    return isinstance(error, NoFp32SetFound) or (survey.reference.model.is_quantized and is_numeric)


def _more_precision(survey: Survey) -> str:
    model = survey.reference.model
    if model.searches_fp32:
        looser = "loosen 'tolerance'" if survey.standard.criteria else "a tolerance in your own terms"
        return f"No small set of sub-modules in fp32 mends it. Use a higher precision, or {looser}."
    return (
        "Use keep_fp32 for the layers it hurts, or fp32."
        if survey.reference.is_program
        else f"{AUTO} Or set precision: fp32."
    )


def _decided_by_rounding(survey: Survey, wrong: WrongAnswer) -> _Cause:
    case = wrong.case
    sites = ((name, first_call(survey.call, case.inputs, survey.reference.device, name)) for name in ("topk", "sort"))
    ranking = [f"equal scores have no order, and {name} is called at {site}" for name, site in sites if site]
    return _Cause(
        ["cause: rounding decides PyTorch's own answer, which noise in the last bits moves as far", *ranking[:1]],
        "No runtime can repeat such an answer. Untrained weights and random inputs bring it about, so check the "
        "checkpoint, and give the model real 'examples'.",
        wrong,
    )


def _too_narrow(survey: Survey, wrong: WrongAnswer) -> _Cause | None:
    """Returns the cause and a fix if eager PyTorch is wrong in this precision too, with no export involved."""
    case, standard = wrong.case, survey.standard
    precision, device = survey.reference.model.precision, survey.reference.device
    narrow = survey.call.in_precision(survey.reference.model)
    seen = observe(narrow, case.inputs, device)
    outputs = {name: seen.outputs[name].astype(want.dtype) for name, want in case.outputs.items()}
    with suppress(Mismatch):
        compare(outputs, case, dataclasses.replace(standard, limit=standard.limit / 2, criteria={}))
        return None
    taps = eager_taps(narrow, case.inputs, device), eager_taps(survey.call, case.inputs, device)
    name, cause = first_divergence(*taps, survey.standard.limit), "rounds too coarsely"
    if seen.out_of_range:
        how, site = seen.out_of_range
        name, cause = site.module or name, f"{how} at {site.line}"
    lines = [f"cause: {precision} {cause}", f"first sub-module that diverges: {repr(name) if name else OUTERMOST}"]
    keep = f"Add '{name}' to keep_fp32, with whatever takes its result if that does not fit either. Or " if name else ""
    return _Cause(lines, f"{AUTO} {keep}{'set' if name else 'Set'} precision: fp32.", wrong)


def _narrow_down(survey: Survey, wrong: WrongAnswer) -> tuple[WrongAnswer, list[str]]:
    runners, usual = wrong.runners, survey.example.sizes
    if wrong.case.values and not _failure(survey, runners, survey.reference.case_at(wrong.case.sizes)):
        return wrong, ["it is right for ordinary values of the same sizes"]
    if wrong.case.sizes == usual or _failure(survey, runners, survey.reference.case_at(usual)):
        return wrong, ["cause: it is wrong for other values than it was exported with, at the very same sizes"]
    moved = [dim for dim, size in wrong.case.sizes.items() if size != usual[dim]]
    lines = [f"it is right at {describe(usual)}, where it was exported"]
    for dim in moved:
        if alone := _failure(survey, runners, survey.reference.case_at(usual | {dim: wrong.case.sizes[dim]})):
            smallest = _smallest(survey, alone, dim)
            return smallest, [*lines, f"dim at fault: '{dim}'; smallest failing size: {smallest.case.sizes[dim]}"]
    if not _failure(survey, runners, survey.reference.example_at(wrong.case.sizes)):
        return wrong, ["it is right for other values of the same sizes"]
    return wrong, [*lines, f"dims at fault, together: {', '.join(map(repr, moved))}"]


def _smallest(survey: Survey, wrong: WrongAnswer, dim: str) -> WrongAnswer:
    """Finds the smallest failing size: walks up the checked sizes to the first failure, then bisects the gap below."""
    sizes, base = survey.reference.dims[dim].sizes, wrong.case.sizes

    def failure_at(index: int) -> WrongAnswer | None:
        return _failure(survey, wrong.runners, survey.reference.case_at(base | {dim: sizes[index]}))

    right, failing, smallest = -1, sizes.index(base[dim]), wrong
    for index in sorted({sizes.index(case.sizes[dim]) for case in survey.cases if case.sizes[dim] < base[dim]}):
        if found := failure_at(index):
            failing, smallest = index, found
            break
        right = index
    while failing - right > 1:
        if found := failure_at(middle := (right + failing) // 2):
            failing, smallest = middle, found
        else:
            right = middle
    return smallest


def _failure(survey: Survey, runners: Sequence[Runner], case: Case) -> WrongAnswer | None:
    try:
        check(runners, [Suite([case])], survey.standard)
    except WrongAnswer as wrong:
        return wrong
    return None


def _frozen_values(survey: Survey, case: Case) -> list[str]:
    """Describes the Python values that the trace froze from its example, and that differ for the failing input."""
    traces = (observe_trace(survey.call, one.inputs, survey.reference.device).freezes for one in (survey.example, case))
    pairs = zip(*traces, strict=False)
    changed = {}
    for frozen, needed in pairs:
        if frozen.site != needed.site:
            break  # the two runs took different branches
        if repr(frozen.value) != repr(needed.value) or frozen.kind == "noise":
            changed[frozen.site] = frozen
    name = next((site.module for site in changed), None)
    if name is None:
        try:
            traced = traced_taps(survey.call, survey.example.inputs, case.inputs, survey.reference.device)
            name = first_divergence(
                traced, eager_taps(survey.call, case.inputs, survey.reference.device), survey.standard.limit
            )
        except RuntimeError as error:  # a wrong trace often does not even run
            log.debug("the trace gave no sub-module outputs: %s", error)
    if name is None:
        return []
    return [
        f"first sub-module that diverges: {repr(name) if name else OUTERMOST}",
        *(f"tracing froze {WHAT_FROZE[frozen.kind]} at {site.line}" for site, frozen in list(changed.items())[:3]),
    ]
