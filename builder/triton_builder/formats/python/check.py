"""Checks a Python model without a server."""

import dataclasses
import functools
import logging
from typing import Any

from triton_builder.core.cases import Case, largest_request
from triton_builder.core.contract import Contract, Tensor, corners
from triton_builder.core.errors import CheckError, InputError
from triton_builder.core.evidence import Evidence
from triton_builder.sources.reference import ModelReference
from triton_builder.spec.schema import Output
from triton_builder.verification.behaviour.batching import for_rows, why_special_rows_matter, why_unbatchable
from triton_builder.verification.behaviour.discovery import discover_contract
from triton_builder.verification.behaviour.repetition import require_repeat
from triton_builder.verification.behaviour.sampling import NOTE, WithFixedNoise, random_outputs
from triton_builder.verification.cases.coverage import Coverage, usual_runs
from triton_builder.verification.cases.special_values import RULE_OUT
from triton_builder.verification.cases.suites import Suite
from triton_builder.verification.cases.variety import outputs_that_must_vary
from triton_builder.verification.checking import WrongAnswer, check
from triton_builder.verification.judging import Standard
from triton_builder.verification.survey import corners_of, standard_of
from triton_builder.verification.traces.observer import observe
from triton_builder.verification.verdict import Verdict

log = logging.getLogger(__name__)


def check_python_model(
    reference: ModelReference, provenance: dict[str, Any]
) -> tuple[Evidence, list[Case], list[Case]]:
    """Returns the evidence, the cases to record and those for warm-up. `provenance` has its weights and tools."""
    name, model = reference.name, reference.model
    log.info("%s: running it, with PyTorch behind its calls", name)
    coverage = Coverage(reference)
    cases = coverage.cases
    for why, sizes, draw in usual_runs(reference):
        cases.append(dataclasses.replace(reference.reference.case(name, sizes, draw), why=why))
    coverage.add_recorded(discover_contract(reference, cases))
    must_vary = _add_special_cases(reference, coverage) if model.source else []
    contract = discover_contract(reference, [*cases, *coverage.recorded, *coverage.special])
    standard = standard_of(reference, contract, cases, coverage.recorded or cases)
    contract = (
        _with_open_ends(contract) if model.is_decoupled else _with_declared_shapes(contract, model.declared_outputs)
    )
    require_repeat(cases[0], reference.run(cases[0].inputs, cases[0].sizes))
    runner, notes = reference.reference.python_model(name), coverage.notes
    if model.source:
        verdict = _against_its_source(reference, coverage, standard, must_vary)
    else:
        verdict = Verdict()
        behind = ", with PyTorch behind its calls" if model.calls else ""
        notes.append(f"It has no source, so its reference answers are its own code's{behind}.")
    usual = functools.cache(lambda: reference.case_at(corners(reference.dims)[1]))  # a whole pipeline's run
    random = random_outputs(reference, lambda: reference.run(usual().inputs, usual().sizes))
    notes += runner.notes() + ([NOTE.format(", ".join(random))] if random else [])
    unbatchable = why_unbatchable(contract, cases + coverage.recorded, reference.run, for_rows(standard))
    evidence = Evidence(
        format="python",
        platform="python",
        level="checked" if model.source else "compiled",
        contract=contract,
        unbatchable=unbatchable or why_special_rows_matter(coverage.mixtures, standard),
        largest_request=largest_request(cases),
        tolerance=standard.limit,
        scales=dict(standard.scales),
        random_outputs=random,
        decoupled=model.is_decoupled,
        calls=model.calls,
        requirements=model.requirements,
        notes=notes + verdict.notes,
        **verdict.as_evidence,
        **provenance,
    )
    # While a model loads, those that it calls may not be ready.
    return evidence, cases, [] if model.calls else [usual()]


def _add_special_cases(reference: ModelReference, coverage: Coverage) -> list[str]:
    """Adds the cases that its source's code calls for. Returns the outputs that must vary."""
    example = coverage.cases[0]
    observed = observe(reference.call, example.inputs, reference.device)
    must_vary = outputs_that_must_vary(reference, example, observed)
    coverage.add_other_values(example, observed)
    coverage.add_special_values(observed)
    coverage.add_variety(must_vary)
    return must_vary


def _against_its_source(
    reference: ModelReference, coverage: Coverage, standard: Standard, must_vary: list[str]
) -> Verdict:
    runner = reference.reference.python_model(reference.name)
    runners = [WithFixedNoise(runner) if reference.samples else runner]
    suites = [
        Suite(coverage.cases, counts_rows=not coverage.recorded),
        Suite(coverage.recorded, counts_rows=True),
        Suite(coverage.special),
    ]
    try:
        return check(runners, suites, standard, corners=corners_of(reference), must_vary=must_vary)
    except WrongAnswer as wrong:
        message = f"its code differs from its source in PyTorch {wrong.message}"
        raise CheckError(message, RULE_OUT if wrong.case.is_special else "", code=wrong.code) from wrong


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
