"""Checks that a front model can tell a request's sizes, and that padding changes no answer."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from triton_builder.core.axes import dims_in, value_at
from triton_builder.core.cases import SPECIAL, SWEEP, Arrays, Case, rows_of
from triton_builder.core.contract import BATCH, Contract, Sizes, describe, within_budget
from triton_builder.core.errors import CheckError, InputError
from triton_builder.core.runner import Runner
from triton_builder.serving.front.files import signature_of
from triton_builder.serving.front.output_axes import with_derived_output_axes
from triton_builder.serving.front.signature import Signature
from triton_builder.spec.schema import Model
from triton_builder.verification.behaviour.batching import for_rows
from triton_builder.verification.cases.defaults import with_defaults
from triton_builder.verification.checking import infer
from triton_builder.verification.judging import Mismatch, Standard, compare
from triton_builder.verification.survey import Survey

FIX = (
    "The model must hide the padding, by a mask or lengths, from every layer that mixes positions. "
    "Set 'pad_with' where 0 is wrong. Or remove batching.pad."
)
NO_CUT = "The checked sizes do not show how the output's length follows the dim. Leave it out, or remove batching.pad."


def with_cuttable_outputs(survey: Survey) -> Survey:
    """Returns the survey with a contract that says where to cut the padding off each output."""
    padded_dims = survey.reference.model.batching.pad
    return dataclasses.replace(survey, contract=with_derived_output_axes(survey.contract, padded_dims, survey.cases))


def require_known_sizes(contract: Contract, model: Model) -> None:
    """The front model reads a dim's size from an axis of that name, in an input that every request has."""
    signature = signature_of(contract, model)
    required = [tensor for tensor in contract.inputs if tensor.name not in model.defaults]
    known = {axis for tensor in required for axis in tensor.shape} & contract.dims.keys()
    for tensor in contract.tensors:
        computed = [axis for axis in tensor.shape if tensor.name in model.defaults or signature.is_padded(axis)]
        if tensor.name in model.inputs:
            values = [model.defaults.get(tensor.name), *signature.length_ranges.get(tensor.name, ())]
            computed += [value for value in values if isinstance(value, str)]
        if unknown := [dim for axis in computed for dim in dims_in(axis) if dim not in known]:
            raise InputError(
                f"'{tensor.name}' cannot be filled in or padded, since no required input has the axis '{unknown[0]}'",
                "Declare that dim as a plain axis of an input that has no default.",
            )
    if missing := [dim for dim in model.batching.pad if dim not in known]:
        raise InputError(f"batching.pad: no required input has an axis '{missing[0]}' that varies")


def require_harmless_in_pytorch(survey: Survey) -> None:
    """It is held to fp32's tolerance at any precision, since other clients' lengths must not show in an answer."""
    _require_batchable(survey.unbatchable)
    signature = signature_of(survey.contract, survey.reference.model)
    standard = for_rows(dataclasses.replace(survey.standard, precision="fp32"))
    cases = itertools.chain(survey.cases, survey.special, survey.recorded, _variants_at_every_size(survey, signature))
    for case, sizes in _trials(survey, signature, cases):
        run = functools.partial(survey.reference.run, sizes=sizes)
        _require_same(signature, case, sizes, run, standard, "in PyTorch")


def require_harmless_in_artifact(survey: Survey, runners: Sequence[Runner], unbatchable: str | None) -> None:
    _require_batchable(unbatchable)
    signature = signature_of(survey.contract, survey.reference.model)
    standard = dataclasses.replace(survey.standard.for_wholes(), criteria={})
    run = functools.partial(infer, runners)
    cases = [case for case in (*survey.cases, *survey.special, *survey.recorded) if case.why != SWEEP]
    for case, sizes in _trials(survey, signature, cases):
        alone = dataclasses.replace(case, outputs=run(case.inputs))
        _require_same(signature, alone, sizes, run, standard, "in the exported model")


def _require_batchable(unbatchable: str | None) -> None:
    if unbatchable:
        raise CheckError(f"batching.pad: requests cannot merge, since {unbatchable}", "Remove batching.pad.")


def _variants_at_every_size(survey: Survey, signature: Signature) -> Iterator[Case]:
    """Yields requests that end where the padding starts, and those with defaults.

    Random lengths and masks mostly end earlier, and a stride may show a fault only at some sizes.
    """
    reference, model = survey.reference, survey.reference.model
    for case in survey.cases:
        sizes = case.sizes | {BATCH: reference.dims[BATCH].min}
        inputs = rows_of(case.inputs, slice(sizes[BATCH]))
        ends = {name: value_at(high, sizes) for name, (_, high) in signature.length_ranges.items()}
        ends |= {name: tensor.mask == "attention" for name, tensor in model.inputs.items() if tensor.mask}
        full = inputs | {name: np.full_like(inputs[name], end) for name, end in ends.items()}
        variants = [*([("full lengths", full)] if ends else []), *with_defaults(model, full, sizes)]
        for why, variant in variants:
            yield Case(sizes, variant, reference.run(variant, sizes), SWEEP if case.why == SWEEP else SPECIAL + why)


def _trials(survey: Survey, signature: Signature, cases: Iterable[Case]) -> Iterator[tuple[Case, Sizes]]:
    """Yields the first rows of each case, with sizes to pad them to: one step longer along each dim, and the max."""
    dims, padded_dims = survey.contract.dims, survey.reference.model.batching.pad
    for case in (case for case in cases if signature.can_pad(case.inputs, case.sizes)):
        pad_targets = [{dim: min(case.sizes[dim] + dims[dim].step, dims[dim].max)} for dim in padded_dims]
        if case.why != SWEEP:  # there may be hundreds
            pad_targets.append({dim: dims[dim].max for dim in padded_dims})
        for target in pad_targets:
            if case.sizes | target == case.sizes:
                continue
            few_rows = min(case.sizes[BATCH], dims[BATCH].min + 1)
            padded_sizes = within_budget(case.sizes | target | {BATCH: few_rows}, dims)
            rows = padded_sizes[BATCH]
            inputs, outputs = rows_of(case.inputs, slice(rows)), rows_of(case.outputs, slice(rows))
            yield Case(case.sizes | {BATCH: rows}, inputs, outputs, case.why), padded_sizes


def _require_same(
    signature: Signature, case: Case, sizes: Sizes, run: Callable[[Arrays], Arrays], standard: Standard, where: str
) -> None:
    values = f", with {case.values}" if case.values else ""
    trial = f"from {describe(case.sizes)} to {describe(sizes)}{values}"
    try:
        compare(signature.cut(run(signature.padded(case.inputs, sizes)), case.sizes), case, standard)
    except (InputError, CheckError) as error:
        cause = error.message.splitlines()[0]
        raise CheckError(f"a padded request fails {where}: {trial}, {cause}", FIX, code="padding") from error
    except Mismatch as error:
        if error.result.code == "shape":
            raise CheckError(f"padding cannot be cut off again: {trial}, {error}", NO_CUT, code="padding") from error
        raise CheckError(f"padding changes the answer {where}: {trial}, {error}", FIX, code="padding") from error
