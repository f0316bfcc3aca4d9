"""Runs a model in eager PyTorch, to find its contract and the cases that its artifact will have to pass."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from triton_builder.core.cases import OTHER_VALUES, SWEEP, Case
from triton_builder.core.contract import Contract, Dim, describe
from triton_builder.core.errors import CheckError, InputError
from triton_builder.core.evidence import Check, LeftOut, Measure
from triton_builder.core.runner import Runner
from triton_builder.sources.eager.call import Call
from triton_builder.sources.eager.precision import require_used
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.reference import ModelReference
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.verification.artifact import check_cases, infer
from triton_builder.verification.batching import (
    ROW_TOLERANCE,
    Mixture,
    why_neighbours_matter,
    why_special_neighbours_matter,
    why_special_rows_matter,
    why_unbatchable,
)
from triton_builder.verification.compare import Mismatch, usual_magnitudes, usual_scales
from triton_builder.verification.coverage import Coverage, cost_of
from triton_builder.verification.criteria import judges_of
from triton_builder.verification.decoding import is_cached_decoder, texts_of
from triton_builder.verification.discovery import discover_contract
from triton_builder.verification.frozen import FrozenValues
from triton_builder.verification.measures import check_unlike_calibration, measures_of
from triton_builder.verification.memory import require_memory
from triton_builder.verification.observer import observe
from triton_builder.verification.repetition import require_repeat
from triton_builder.verification.rollouts import Rollout, check_rollouts
from triton_builder.verification.rounding import check_unusual
from triton_builder.verification.sampling import NOTE, random_outputs
from triton_builder.verification.sequences import notes_on_state, sequences_of
from triton_builder.verification.sizes import sizes_to_export
from triton_builder.verification.tolerance import Tolerance
from triton_builder.verification.traces import Traces

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    checks: list[Check]
    left_out: list[LeftOut]
    unbatchable: str | None  # why Triton must not batch the artifact
    measures: list[Measure]


@dataclass(frozen=True)
class Survey:
    reference: ModelReference
    call: Call  # what gets exported: the module after its `prepare` hook
    example: Case  # what it is exported with
    cases: list[Case]
    unusual: list[Case]  # special values and recorded requests, which are not published with the model
    mixtures: list[Mixture]
    rollouts: list[Rollout]
    contract: Contract
    tolerance: Tolerance
    unbatchable: str | None
    frozen: FrozenValues
    random_outputs: list[str]
    notes: list[str]
    further: Sequence[Case] = ()  # its task's own samples, and a batch of those that are held out
    calibrated_on: int | None = None  # the number of real samples, if it is calibrated
    held_out: Sequence[Case] | None = None  # real requests that the calibration did not use, if it used real ones

    @property
    def to_record(self) -> list[Case]:
        """The cases that validate it on a server."""
        if self.contract.state:
            return [case for rollout in self.rollouts for case in rollout.steps]
        return [case for case in self.cases if case.why != SWEEP]

    @property
    def is_calibrated(self) -> bool:
        return self.calibrated_on is not None

    @property
    def in_fp32(self) -> "Survey":
        """The same survey, for the fp32 export that a lower precision starts from."""
        tolerance = Tolerance(
            max(DEFAULT_TOLERANCE["tf32" if self.reference.model.tf32 else "fp32"], self.tolerance.limit / 10)
        )
        tolerance.scales, tolerance.magnitudes = self.tolerance.scales, self.tolerance.magnitudes
        return dataclasses.replace(self, tolerance=tolerance, calibrated_on=None, held_out=None)

    def check(self, runners: Sequence[Runner]) -> Checked:
        """Checks an artifact. Raises WrongAnswer if it fails a case."""
        real = [*(case for case in self.unusual if case.is_recorded), *(self.held_out or ())]
        checks = check_cases(runners, self.cases if self.held_out is None else (), self.tolerance)
        checks += check_cases(runners, [*(real if self.is_calibrated else ()), *self.further], self.tolerance)
        # The further cases are odd on purpose, or repeats, and would distort a share of rows.
        further = () if self.tolerance.counts_rows else self.further
        measures = measures_of(runners, [*(real or self.cases), *further], self.tolerance)
        if not self.is_calibrated:
            unusual, left_out = check_unusual(self.reference, runners, self.unusual, self.tolerance)
        else:
            generated = [case for case in self.cases if self.held_out is not None and case.why != SWEEP]
            generated += [case for case in self.unusual if case.is_special]
            unusual, left_out = check_unlike_calibration(runners, generated, self.tolerance)
        checks += unusual + check_rollouts(runners, self.rollouts, self.tolerance)
        run = functools.partial(infer, runners)
        reason = self.unbatchable or why_neighbours_matter(self.reference, self.example, run, self.tolerance)
        # Otherwise the artifact is so close to PyTorch that it shares PyTorch's independence.
        differs = left_out or any(error > ROW_TOLERANCE / 2 for check in checks for error in check.errors.values())
        if differs and not reason:
            reason = why_special_neighbours_matter(self.mixtures, run, self.tolerance)
        return Checked(checks, left_out, reason, measures)


def survey_model(reference: ModelReference, profiles: Sequence[Mapping[str, Dim]], first: Case | None = None) -> Survey:
    """Runs a model to find its cases and contract. `first` is a saved failure, which is checked before all others."""
    log.info("%s: running PyTorch", reference.name)
    model, call, coverage = reference.model, reference.call, Coverage(reference)
    tolerance = Tolerance(reference.project.tolerance(reference.name))
    _require_finite_weights(call.module)
    require_memory(reference)
    if first:
        coverage.add_inputs("replay", first.sizes, first.inputs)
    coverage.add_usual(profiles)
    cases, example = coverage.cases, reference.example_at(sizes_to_export(reference.dims))
    coverage.add_recorded(discover_contract(reference, cases))  # whose refusals are clearer than later ones
    with reported_as(CheckError, "it fails on an input that it took before"):
        observed = observe(call, example.inputs, reference.device)
    for case in (example, cases[0]):  # the first too, since all the others have run in between
        require_repeat(case, reference.run(case.inputs, case.sizes))
    traces = Traces(reference, call)
    if not reference.is_program:
        coverage.add_comparisons(traces, example.sizes)
        coverage.add_other_values(example, observed)
    coverage.add_special_values(observed)
    coverage.add_sweep(example, observed)
    if reference.project.is_prepared(reference.name):
        # Only now that the answers are in: a hook may patch a class, and with it the untouched module.
        call = _prepared(reference, example, tolerance)
        traces = Traces(reference, call)
        if not reference.is_program:
            coverage.add_comparisons(traces, example.sizes)
    every_size = set() if reference.is_program else coverage.add_every_size(traces, example, observed)
    unusual = coverage.recorded + coverage.special
    frozen = FrozenValues(traces, [*(case for case in cases if case.why == OTHER_VALUES), *unusual], every_size)
    frozen.require_known_lines()
    if model.precision in ("fp16", "bf16") and not reference.is_program:
        runs = (functools.partial(call, to_tensors(case.inputs, reference.device)) for case in cases)
        require_used(call.module, model.kept, runs)
    contract = discover_contract(reference, [*cases, example, *unusual])
    tolerance.scales, tolerance.magnitudes = usual_scales(cases), usual_magnitudes([example], example.outputs)
    tolerance.judges = judges_of(reference.project.criteria(reference.name), example.outputs, reference.project.folder)
    unbatchable = (
        why_unbatchable(contract, cases + coverage.recorded, reference.run, tolerance)
        or why_neighbours_matter(reference, example, lambda inputs: reference.run(inputs, example.sizes), tolerance)
        or why_special_rows_matter(reference, coverage.mixtures, tolerance)
        or frozen.why_rows_may_meet(example)
    )
    random = random_outputs(reference, lambda: reference.run(example.inputs, example.sizes))
    if set(random) & set(contract.state.values()):  # the next request's answers follow it
        random = list(example.outputs)
    rollouts = sequences_of(reference, contract, cost_of(reference, example, observed)) if contract.state else []
    rollouts += texts_of(reference) if is_cached_decoder(reference) and not contract.state else []
    return Survey(
        reference,
        call,
        example,
        cases,
        unusual,
        coverage.mixtures,
        rollouts,
        contract,
        tolerance,
        unbatchable,
        frozen,
        random,
        coverage.notes + notes_on_state(contract) + ([NOTE.format(", ".join(random))] if random else []),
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


def _prepared(reference: ModelReference, example: Case, tolerance: Tolerance) -> Call:
    """Returns the call after the `prepare` hook, and checks that the hook has not changed the answers."""
    call, hook = reference.reference.prepared(reference.name), reference.model.prepare or "merging the adapter"
    with reported_as(CheckError, f"the module fails after {hook}"):
        outputs = to_arrays(call(to_tensors(example.inputs, reference.device)))
    try:
        tolerance.compare(outputs, example.outputs)
    except Mismatch as mismatch:
        raise CheckError(
            f"{hook} changes the module's answers: at {describe(example.sizes)}, {mismatch}",
            "A hook may change how they are computed. To change what they are, do that in the factory.",
        ) from None
    return call
