"""Checks a Python model without a server."""

import dataclasses
import functools
import logging
from typing import Any

from triton_builder.core.cases import Case, largest_request
from triton_builder.core.contract import Contract, Tensor, corners
from triton_builder.core.errors import CheckError, InputError
from triton_builder.core.evidence import Evidence, LeftOut
from triton_builder.sources.reference import ModelReference
from triton_builder.spec.schema import Output
from triton_builder.verification.artifact import WrongAnswer, check_cases
from triton_builder.verification.batching import why_unbatchable
from triton_builder.verification.compare import usual_magnitudes, usual_scales
from triton_builder.verification.coverage import Coverage, usual_runs
from triton_builder.verification.discovery import discover_contract
from triton_builder.verification.repetition import require_repeat
from triton_builder.verification.rounding import check_unusual
from triton_builder.verification.sampling import NOTE, WithFixedNoise, random_outputs
from triton_builder.verification.tolerance import Tolerance

log = logging.getLogger(__name__)


def check_python_model(
    reference: ModelReference, provenance: dict[str, Any]
) -> tuple[Evidence, list[Case], list[Case]]:
    """Returns the evidence, the cases to record and those for warm-up. `provenance` has its weights and tools."""
    name, model = reference.name, reference.model
    log.info("%s: running it, with PyTorch behind its calls", name)
    cases = [
        dataclasses.replace(reference.reference.case(name, sizes, draw), why=why)
        for why, sizes, draw in usual_runs(reference)
    ]
    coverage = Coverage(reference)
    coverage.add_recorded(discover_contract(reference, cases))
    unusual = coverage.recorded + coverage.special
    contract = discover_contract(reference, cases + unusual)
    contract = (
        _with_open_ends(contract) if model.is_decoupled else _with_declared_shapes(contract, model.declared_outputs)
    )
    require_repeat(cases[0], reference.run(cases[0].inputs, cases[0].sizes))
    tolerance, checks, notes = Tolerance(reference.project.tolerance(name)), [], coverage.notes
    left_out = list[LeftOut]()
    tolerance.magnitudes = usual_magnitudes(cases, cases[0].outputs)
    tolerance.scales, runner = usual_scales(cases), reference.reference.python_model(name)
    if model.source:
        runners = [WithFixedNoise(runner) if reference.samples else runner]
        try:
            checks = check_cases(runners, cases, tolerance)
            more, left_out = check_unusual(reference, runners, unusual, tolerance)
            checks += more
        except WrongAnswer as wrong:
            raise CheckError(f"its code differs from its source in PyTorch {wrong.message}") from wrong
    else:
        behind = ", with PyTorch behind its calls" if model.calls else ""
        notes.append(f"It has no source, so its reference answers are its own code's{behind}.")
    usual = functools.cache(lambda: reference.case_at(corners(reference.dims)[1]))  # a whole pipeline's run
    random = random_outputs(reference, lambda: reference.run(usual().inputs, usual().sizes))
    notes += runner.notes() + ([NOTE.format(", ".join(random))] if random else [])
    unbatchable = why_unbatchable(contract, cases + coverage.recorded, reference.run, tolerance, at_most=1)
    evidence = Evidence(
        format="python",
        platform="python",
        level="checked" if model.source else "compiled",
        contract=contract,
        unbatchable=unbatchable,
        largest_request=largest_request(cases),
        tolerance=tolerance.limit,
        tolerances=tolerance.same_verdicts,
        scales=dict(tolerance.scales),
        checks=checks,
        left_out=left_out,
        random_outputs=random,
        decoupled=model.is_decoupled,
        calls=model.calls,
        requirements=model.requirements,
        notes=notes,
        **provenance,
    )
    # While a model loads, those that it calls may not be ready.
    return evidence, cases, [] if model.calls else [usual()]


def _with_open_ends(contract: Contract) -> Contract:
    """A decoupled model's responses were joined along the last axis, so each may have any length there."""
    outputs = (
        tensor.model_copy(update={"shape": (*tensor.shape[:-1], f"{tensor.name}_piece")}) for tensor in contract.outputs
    )
    return contract.model_copy(update={"outputs": tuple(outputs)})


def _with_declared_shapes(contract: Contract, declared: dict[str, Output]) -> Contract:
    """Applies the declared output shapes, since an axis may depend on the data in a way that no example showed."""

    def merged(tensor: Tensor) -> Tensor:
        if (shape := declared[tensor.name].shape) is None:
            return tensor
        pairs = list(zip(tensor.shape, shape, strict=False))
        if len(shape) != len(tensor.shape) or any(isinstance(axis, int) and axis != seen for seen, axis in pairs):
            raise InputError(f"it returns '{tensor.name}' as {list(tensor.shape)}, and 'outputs' declares {shape}")
        return tensor.model_copy(
            update={"shape": tuple(seen if seen in contract.dims else axis for seen, axis in pairs)}
        )

    return contract.model_copy(update={"outputs": tuple(map(merged, contract.outputs))})
