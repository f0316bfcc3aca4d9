"""Runs a model in eager PyTorch, to find its contract and the cases that its artifact will have to pass."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from triton_builder.core.cases import OTHER_VALUES, SWEEP, Case
from triton_builder.core.contract import Contract, Dim, Sizes, corners, describe
from triton_builder.core.errors import CheckError, InputError
from triton_builder.core.runner import Runner
from triton_builder.sources.eager.call import Call
from triton_builder.sources.eager.precision import require_used
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.reference import ModelReference
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.verification.behaviour import batching
from triton_builder.verification.behaviour.discovery import discover_contract
from triton_builder.verification.behaviour.memory import require_memory
from triton_builder.verification.behaviour.repetition import require_repeat
from triton_builder.verification.behaviour.sampling import NOTE, random_outputs
from triton_builder.verification.cases.coverage import Coverage, Mixture, cost_of
from triton_builder.verification.cases.decoding import is_cached_decoder, texts_of
from triton_builder.verification.cases.sequences import late_requests, notes_on_state, sequences_of
from triton_builder.verification.cases.sizes import sizes_to_export
from triton_builder.verification.cases.suites import Rollout, Suite
from triton_builder.verification.cases.variety import outputs_that_must_vary
from triton_builder.verification.checking import check, infer
from triton_builder.verification.judging import Mismatch, Standard, compare
from triton_builder.verification.measures.criteria import criteria_by_output
from triton_builder.verification.measures.parts import Parts
from triton_builder.verification.measures.rounding import Rounding
from triton_builder.verification.measures.whole import usual_magnitudes, usual_scales
from triton_builder.verification.traces.collection import Traces
from triton_builder.verification.traces.frozen import FrozenValues
from triton_builder.verification.traces.observation import Observation, Tables
from triton_builder.verification.traces.observer import observe
from triton_builder.verification.verdict import Verdict

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """The real data of a calibrated model."""

    count: int  # the samples that it is calibrated on
    held_out: Sequence[Case]  # those that it is checked on
    stretched: Sequence[Case]  # the same values, at the corners of the dims and in a full batch


@dataclass(frozen=True)
class Survey:
    reference: ModelReference
    call: Call  # what gets exported: the module after its `prepare` hook
    example: Case  # what it is exported with
    contract: Contract
    cases: list[Case]  # generated ones
    special: list[Case]
    recorded: list[Case]
    mixtures: list[Mixture]
    rollouts: list[Rollout]
    standard: Standard
    must_vary: list[str]
    unbatchable: str | None
    frozen: FrozenValues
    tables: Tables
    random_outputs: list[str]
    notes: list[str]
    task_samples: Sequence[Case] = ()
    calibration: Calibration | None = None

    @property
    def to_record(self) -> list[Case]:
        """The cases that validate it on a server. Special values and the user's data are not published."""
        if self.contract.state:
            return [case for rollout in self.rollouts for case in rollout.steps]
        return [case for case in self.cases if case.why != SWEEP]

    @property
    def is_judged_on_texts(self) -> bool:
        """Whether it is a decoder in 8 bits, whose task has supplied the steps of real texts."""
        return is_cached_decoder(self.reference) and bool(self.task_samples) and self.calibration is None

    @property
    def suites(self) -> list[Suite]:
        if self.calibration:
            generated = [case for case in self.cases if case.why != SWEEP]
            return [
                Suite([*self.recorded, *self.calibration.held_out], counts_rows=True),
                Suite([*self.task_samples, *self.calibration.stretched]),
                Suite([*generated, *self.special], excuse="unlike the calibration"),  # fixed scales clip them
            ]
        if self.is_judged_on_texts:
            return [
                Suite([*self.recorded, *self.task_samples], counts_rows=True),
                Suite([*self.cases, *self.special], excuse="unlike a real cache"),  # on noise, a small error can grow
            ]
        return [
            Suite(self.cases, counts_rows=not self.recorded),
            Suite(self.recorded, counts_rows=True),
            Suite([*self.task_samples, *self.special]),
        ]

    @property
    def in_fp32(self) -> "Survey":
        """The same survey, for the fp32 export that a lower precision starts from."""
        precision = "tf32" if self.reference.model.tf32 else "fp32"
        limit = max(DEFAULT_TOLERANCE[precision], self.standard.limit / 10)
        standard = dataclasses.replace(
            self.standard, limit=limit, criteria={}, by_norm=(), precision=precision, accepted=None
        )
        return dataclasses.replace(self, standard=standard, calibration=None)

    def check(self, runners: Sequence[Runner]) -> Verdict:
        """Raises Rejected if the artifact fails."""
        return check(
            runners,
            self.suites,
            self.standard,
            rollouts=self.rollouts,
            corners=() if self.is_judged_on_texts else corners_of(self.reference),  # a miss there is tried in fp32
            must_vary=self.must_vary,
        )

    def why_unbatchable(self, runners: Sequence[Runner], verdict: Verdict) -> str | None:
        """Returns why Triton must not batch an artifact that has passed, or None if it may."""
        run = functools.partial(infer, runners)
        if reason := self.unbatchable or batching.why_neighbours_matter(
            self.reference, self.example, run, self.standard
        ):
            return reason
        errors = [error for check in verdict.checks for error in check.errors.values()]
        if not verdict.left_out and max(errors) <= batching.ROW_TOLERANCE / 2:
            return None  # it is so close to PyTorch that it shares PyTorch's independence
        return batching.why_special_neighbours_matter(self.mixtures, run, self.standard)


def survey_model(reference: ModelReference, profiles: Sequence[Mapping[str, Dim]], first: Case | None = None) -> Survey:
    """Runs a model to find its cases and contract. `first` is a saved failure, which is checked before all others."""
    log.info("%s: running PyTorch", reference.name)
    _require_finite_weights(reference.call.module)
    require_memory(reference)
    coverage = Coverage(reference)
    if first:
        coverage.add_inputs("replay", first.sizes, first.inputs)
    coverage.add_usual(profiles)
    usual = list(coverage.cases)
    coverage.add_defaults()
    example = reference.example_at(sizes_to_export(reference.dims))
    coverage.add_recorded(discover_contract(reference, usual))  # whose refusals are clearer than later ones
    with reported_as(CheckError, "it fails on an input that it took before"):
        observed = observe(reference.call, example.inputs, reference.device)
    for case in (example, usual[0]):  # the first too, since all the others have run in between
        require_repeat(case, reference.run(case.inputs, case.sizes))
    must_vary = outputs_that_must_vary(reference, example, observed)
    call, frozen = _add_cases_that_it_calls_for(reference, coverage, example, observed, must_vary)
    contract = discover_contract(reference, [*coverage.cases, example, *coverage.recorded, *coverage.special])
    rollouts = _rollouts(reference, contract, example, observed)
    coverage.special += late_requests(reference, contract, rollouts)
    standard = standard_of(reference, contract, [example, *usual], coverage.recorded or coverage.cases)
    if reference.model.precision in ("fp16", "bf16") and not reference.is_program:
        runs = (functools.partial(call, to_tensors(case.inputs, reference.device)) for case in coverage.cases)
        require_used(call.module, reference.model.kept, runs)
    random = random_outputs(reference, lambda: reference.run(example.inputs, example.sizes))
    if set(random) & set(contract.state.values()):  # the next request's answers follow it
        random = list(example.outputs)
    return Survey(
        reference=reference,
        call=call,
        example=example,
        contract=contract,
        cases=coverage.cases,
        special=coverage.special,
        recorded=coverage.recorded,
        mixtures=coverage.mixtures,
        rollouts=rollouts,
        standard=standard,
        must_vary=must_vary,
        unbatchable=_why_unbatchable(reference, contract, coverage, example, standard, frozen),
        frozen=frozen,
        tables=observed.tables,
        random_outputs=random,
        notes=coverage.notes + notes_on_state(contract) + ([NOTE.format(", ".join(random))] if random else []),
    )


def corners_of(reference: ModelReference) -> list[Sizes]:
    return [reference.nearest(sizes) for sizes in corners(reference.dims)]


def standard_of(
    reference: ModelReference, contract: Contract, usual: Sequence[Case], counted: Sequence[Case]
) -> Standard:
    """`usual` cases show each output's magnitudes. The rows of `counted` ones decide a top-k agreement."""
    project, model = reference.project, reference.model
    limit = project.tolerance(reference.name)
    precision = "tf32" if model.tf32 and model.precision == "fp32" else model.precision
    floats = [tensor for tensor in contract.outputs if "float" in tensor.dtype]
    criteria = criteria_by_output(project.criteria(reference.name), counted, limit, project.folder)
    return Standard(
        limit=limit,
        scales=usual_scales(usual),
        magnitudes=usual_magnitudes(usual[:1], usual[0].outputs),
        criteria=criteria,
        by_norm=[name for name, criterion in criteria.items() if criterion.criteria.norm_error],
        rounding=Rounding(reference),
        parts={one.name: Parts.of(one.served_shape, [case.outputs[one.name] for case in usual]) for one in floats},
        precision=precision,
        accepted=None if model.precision == "fp32" else model.accept_special_error,
    )


def _add_cases_that_it_calls_for(
    reference: ModelReference, coverage: Coverage, example: Case, observed: Observation, must_vary: Sequence[str]
) -> tuple[Call, FrozenValues]:
    """Adds the cases that follow from the model's own code. Returns the call to export, and what a trace freezes."""
    call, traces = reference.call, Traces(reference, reference.call)
    if not reference.is_program:
        coverage.add_comparisons(traces, example.sizes)
        coverage.add_other_values(example, observed)
    coverage.add_special_values(observed)
    coverage.add_sweep(example, observed)
    coverage.add_variety(must_vary)
    if reference.project.is_prepared(reference.name):
        # Only now that the answers are in: a hook may patch a class, and with it the untouched module.
        call = _prepared(reference, example)
        traces = Traces(reference, call)
        if not reference.is_program:
            coverage.add_comparisons(traces, example.sizes)
    every_size = set() if reference.is_program else coverage.add_every_size(traces, example, observed)
    other_values = [case for case in coverage.cases if case.why == OTHER_VALUES]
    frozen = FrozenValues(traces, [*other_values, *coverage.recorded, *coverage.special], every_size)
    frozen.require_known_lines()
    return call, frozen


def _rollouts(reference: ModelReference, contract: Contract, example: Case, observed: Observation) -> list[Rollout]:
    if contract.state:
        return sequences_of(reference, contract, cost_of(reference, example, observed))
    return texts_of(reference) if is_cached_decoder(reference) else []


def _why_unbatchable(
    reference: ModelReference,
    contract: Contract,
    coverage: Coverage,
    example: Case,
    standard: Standard,
    frozen: FrozenValues,
) -> str | None:
    """Returns a reason if the rows of a batch meet in PyTorch itself."""
    in_fp32 = dataclasses.replace(standard, precision="fp32")
    run_example = functools.partial(reference.run, sizes=example.sizes)
    return (
        batching.why_unbatchable(
            contract, coverage.cases + coverage.recorded, reference.run, batching.for_rows(in_fp32)
        )
        or batching.why_neighbours_matter(reference, example, run_example, in_fp32)
        or batching.why_special_rows_matter(coverage.mixtures, in_fp32)
        or frozen.why_rows_may_meet(example)
    )


def _require_finite_weights(module: torch.nn.Module) -> None:
    suspects = [(name, weight) for name, weight in module.named_parameters() if not weight.sum().isfinite()]
    broken = [name for name, weight in suspects if not weight.isfinite().all()]  # a sum is quick, but can overflow
    broken += [name for name, buffer in module.named_buffers() if buffer.isnan().any()]  # a mask may hold -inf
    if broken:
        raise InputError(
            f"the weight '{broken[0]}' is not finite: it holds NaN or infinite values",
            "Training may have diverged; take an earlier checkpoint.",
        )


def _prepared(reference: ModelReference, example: Case) -> Call:
    """Returns the call after the `prepare` hook. It stops early if that is plainly wrong; the check sees the rest."""
    call, hook = reference.reference.prepared(reference.name), reference.model.prepare or "merging the adapter"
    with reported_as(CheckError, f"the module fails after {hook}"):
        outputs = to_arrays(call(to_tensors(example.inputs, reference.device)))
    try:
        compare(outputs, example, Standard(reference.project.tolerance(reference.name)))
    except Mismatch as mismatch:
        raise CheckError(
            f"{hook} changes the module's answers: at {describe(example.sizes)}, {mismatch}",
            "A hook may change how they are computed. To change what they are, do that in the factory.",
            code=mismatch.result.code,
        ) from None
    return call
