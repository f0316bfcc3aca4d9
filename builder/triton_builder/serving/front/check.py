"""Checks that a front model can tell a request's sizes, and that padding changes no answer."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from triton_builder.core.axes import dims_in
from triton_builder.core.cases import SWEEP, Arrays, Case, rows_of
from triton_builder.core.contract import BATCH, Contract, Sizes, describe, within_budget
from triton_builder.core.errors import CheckError, InputError
from triton_builder.core.runner import Runner
from triton_builder.serving.front.files import signature_of
from triton_builder.serving.front.output_axes import with_derived_output_axes
from triton_builder.serving.front.signature import Signature
from triton_builder.spec.schema import Model
from triton_builder.verification.behaviour.batching import for_rows
from triton_builder.verification.checking import infer
from triton_builder.verification.judging import Mismatch, Standard, compare
from triton_builder.verification.survey import Survey

FIX = "Give the model a mask or lengths, and set 'pad_with' where 0 is wrong. Or remove batching.pad."
NO_CUT = "The checked sizes do not show how its length follows the dim. Leave that output out, or remove batching.pad."


def checked_in_pytorch(survey: Survey) -> Survey:
    """Returns the survey, whose contract now says where to cut each output."""
    model = survey.reference.model
    _require_known_sizes(survey.contract, model)
    if not model.batching.pad:
        return survey
    contract = with_derived_output_axes(survey.contract, model.batching.pad, survey.cases)
    survey = dataclasses.replace(survey, contract=contract)
    _require_harmless_in_pytorch(survey)
    return survey


def _require_known_sizes(contract: Contract, model: Model) -> None:
    """The front model reads a dim's size from an axis of that name, in an input that every request has."""
    signature = signature_of(contract, model)
    required = [tensor for tensor in contract.inputs if tensor.name not in model.defaults]
    known = {axis for tensor in required for axis in tensor.shape} & contract.dims.keys()
    for tensor in contract.tensors:
        computed = [axis for axis in tensor.shape if tensor.name in model.defaults or signature.is_padded(axis)]
        if unknown := [dim for axis in computed for dim in dims_in(axis) if dim not in known]:
            raise InputError(
                f"'{tensor.name}' cannot be filled in or padded, since no required input has the axis '{unknown[0]}'",
                "Declare that dim as a plain axis of an input that has no default.",
            )
    if missing := [dim for dim in model.batching.pad if dim not in known]:
        raise InputError(f"batching.pad: no required input has an axis '{missing[0]}' that varies")


def _require_harmless_in_pytorch(survey: Survey) -> None:
    """It is held to fp32's tolerance at any precision, since other clients' lengths must not show in an answer."""
    _require_batchable(survey.unbatchable)
    standard = for_rows(dataclasses.replace(survey.standard, precision="fp32"))
    for case, sizes in _trials(survey):
        run = functools.partial(survey.reference.run, sizes=sizes)
        _require_same(_signature(survey), case, sizes, run, standard, "in PyTorch")


def require_harmless_in_artifact(survey: Survey, runners: Sequence[Runner], unbatchable: str | None) -> None:
    _require_batchable(unbatchable)
    standard = dataclasses.replace(survey.standard.for_wholes(), criteria={})
    run = functools.partial(infer, runners)
    for case, sizes in _trials(survey):
        if case.why != SWEEP:
            alone = dataclasses.replace(case, outputs=run(case.inputs))
            _require_same(_signature(survey), alone, sizes, run, standard, "in the exported model")


def _require_batchable(unbatchable: str | None) -> None:
    if unbatchable:
        raise CheckError(f"batching.pad: requests cannot merge, since {unbatchable}", "Remove batching.pad.")


def _signature(survey: Survey) -> Signature:
    return signature_of(survey.contract, survey.reference.model)


def _trials(survey: Survey) -> Iterator[tuple[Case, Sizes]]:
    """Yields the first rows of each case with sizes to pad them to: one step on along each dim, and the largest."""
    dims, padded = survey.contract.dims, survey.reference.model.batching.pad
    for whole in (*survey.cases, *survey.special, *survey.recorded):
        targets = [{dim: min(whole.sizes[dim] + dims[dim].step, dims[dim].max)} for dim in padded]
        if whole.why != SWEEP:  # there may be hundreds
            targets.append({dim: dims[dim].max for dim in padded})
        for target in targets:
            if whole.sizes | target == whole.sizes:
                continue
            rows = min(whole.sizes[BATCH], dims[BATCH].min + 1)
            sizes = within_budget(whole.sizes | target | {BATCH: rows}, dims)
            inputs, outputs = (rows_of(arrays, slice(sizes[BATCH])) for arrays in (whole.inputs, whole.outputs))
            yield Case(whole.sizes | {BATCH: sizes[BATCH]}, inputs, outputs, whole.why), sizes


def _require_same(
    signature: Signature, case: Case, sizes: Sizes, run: Callable[[Arrays], Arrays], standard: Standard, where: str
) -> None:
    try:
        compare(signature.cut(run(signature.padded(case.inputs, sizes)), case.sizes), case, standard)
    except (Mismatch, InputError, CheckError) as error:
        is_uncut = isinstance(error, Mismatch) and error.result.code == "shape"
        values = f", with {case.values}" if case.values else ""
        raise CheckError(
            f"padding changes the answer {where}: from {describe(case.sizes)} to {describe(sizes)}{values}, "
            f"{str(error).splitlines()[0]}",
            NO_CUT if is_uncut else FIX,
            code="padding",
        ) from error
