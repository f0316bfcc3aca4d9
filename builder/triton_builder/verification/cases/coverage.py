"""Collects the cases that a model's artifact will have to pass."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from triton_builder.core.cases import OTHER_VALUES, SPECIAL, STRING, SWEEP, Array, Arrays, Case
from triton_builder.core.contract import BATCH, Contract, Dim, Sizes, corners
from triton_builder.core.errors import CheckError, InputError
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.reference import ModelReference
from triton_builder.system.large_arrays import has_nan
from triton_builder.verification.cases.branches import other_values, sizes_at_comparisons
from triton_builder.verification.cases.defaults import with_defaults
from triton_builder.verification.cases.recorded import request_cases
from triton_builder.verification.cases.sizes import sizes_to_check, sizes_to_export, sizes_to_sweep
from triton_builder.verification.cases.special_values import range_ends, small_sizes, special_inputs
from triton_builder.verification.cases.variety import TRIES, varied_inputs
from triton_builder.verification.traces.collection import Traces
from triton_builder.verification.traces.conversions import Place
from triton_builder.verification.traces.observation import Observation
from triton_builder.verification.traces.observer import observe
from triton_builder.verification.traces.sites import Site
from triton_builder.verification.traces.size_conditions import dims_of
from triton_builder.verification.verdict import are_alike

MOST_OTHER_VALUES = 64
MOST_BRANCHES, MOST_TRACES = 4, 64  # to search for comparisons in
MOST_SIZES = 8192
MOST_MIXED = 8  # requests in one batch
MOST_MIXED_REQUESTS = 32
MIXED = "special and ordinary rows in one batch"
# The sweep's budget is counted in tensor elements, not in seconds, so that every machine checks the same sizes.
SWEEP_BUDGET = 1e8
EVERY_SIZE_BUDGET = 20 * SWEEP_BUDGET
ELEMENTS_PER_OPERATION = 5000
ELEMENTS_PER_PROGRAM_BYTE = 2  # a TorchScript or ONNX file hides its operations, so its size stands in for them


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Special or recorded requests, merged behind an ordinary one as Triton would merge them."""

    merged: Case
    parts: Sequence[Case]


class Coverage:
    """A growing list of cases. Each method adds those of one kind."""

    def __init__(self, reference: ModelReference) -> None:
        self._reference = reference
        self._tried: list[Sizes] = []
        self.cases: list[Case] = []
        self.special: list[Case] = []
        self.recorded: list[Case] = []
        self.mixtures: list[Mixture] = []
        self.notes: list[str] = []

    def add_inputs(self, why: str, sizes: Sizes, inputs: Arrays) -> None:
        self.cases.append(Case(sizes, inputs, self._reference.run(inputs, sizes), why))

    def add_sizes(self, why: str, sizes: Sizes) -> bool:
        """Adds a case at the nearest possible sizes unless they were tried. Returns whether they are new."""
        sizes = self._reference.nearest(sizes)
        if is_new := sizes not in self._tried:
            self._tried.append(sizes)
            self.cases.append(dataclasses.replace(self._reference.case_at(sizes), why=why))
        return is_new

    def add_usual(self, profiles: Sequence[Mapping[str, Dim]]) -> None:
        """Adds cases at the standard sizes for every model, at those of its example files, and for each string."""
        reference = self._reference
        all_models, name = reference.reference, reference.name
        axes = [axis for tensor in reference.model.inputs.values() for axis in tensor.shape or ()]
        fixed = {axis for axis in axes if isinstance(axis, int)}
        for why, sizes in sizes_to_check(reference.dims, profiles, reference.project.spec.seed, fixed):
            self.add_sizes(why, sizes)
        for sizes in all_models.stored_sizes(name):
            self.add_sizes("file", sizes_to_export(reference.dims) | sizes)
        self.cases += [
            dataclasses.replace(all_models.case(name, *run), why=STRING) for run in all_models.string_runs(name)
        ]

    def add_defaults(self) -> None:
        """Adds cases with optional inputs at their defaults, at the min and the opt sizes."""
        reference = self._reference
        for sizes in map(reference.nearest, corners(reference.dims)[:2]) if reference.model.defaults else ():
            for why, inputs in with_defaults(reference.model, reference.inputs_at(sizes), sizes):
                self.add_inputs(why, sizes, inputs)
                if _has_nan(self.cases[-1].outputs):
                    raise InputError(f"the model itself gives NaN with {why}", "Choose a value that it is defined on.")

    def add_comparisons(self, traces: Traces, usual: Sizes) -> None:
        """Adds cases on both sides of each size comparison, and of those that only another branch reaches."""
        starts, known, outcomes = [usual], set[Place](), set[object]()
        for start in itertools.islice(starts, MOST_BRANCHES):
            known |= _conditions(traces.at(start).seen).keys()
            outcomes |= _conditions(traces.at(start).seen).items()
            # In a trace, since libraries often take their short cuts in eager runs only.
            for site, sizes in sizes_at_comparisons(self._reference.dims, start, lambda sizes: traces.at(sizes).seen):
                self.add_sizes(f"comparison at {site.line}", sizes)
                if len(traces) < MOST_TRACES and _has_one_outcome(traces, site):
                    traces.at(sizes)
            for trace in traces:
                conditions = _conditions(trace.seen)
                if new := conditions.items() - outcomes:  # what a trace shows counts only if its sizes are checked
                    site = next(one.site for one in trace.seen.freezes if one.key[0] in dict(new))
                    self.add_sizes(f"comparison at {site.line}", trace.sizes)
                    outcomes |= new
                if conditions.keys() - known:
                    known |= conditions.keys()
                    starts.append(trace.sizes)

    def add_every_size(self, traces: Traces, example: Case, observed: Observation) -> set[Place]:
        """Adds every size that a frozen number can have, where that is affordable. Returns the places of those numbers.

        Python may do anything with such a number, so nothing less shows that the trace is right.
        """
        reference, usual, covered = self._reference, traces.at(example.sizes), set[Place]()
        numbers = [freeze for freeze in usual.seen.freezes if freeze.kind == "size"]
        for place in dict.fromkeys(freeze.key[0] for freeze in numbers):
            names = {dim for one in numbers if one.key[0] == place for dim in dims_of(traces, usual, one)}
            ranges = {name: dim.sizes for name, dim in reference.dims.items() if name in names}
            if not ranges or math.prod(map(len, ranges.values())) > MOST_SIZES:
                continue
            small, cost = small_sizes(reference.dims), cost_of(reference, example, observed)
            grid = [small | dict(zip(ranges, sizes, strict=True)) for sizes in itertools.product(*ranges.values())]
            if sum(map(cost, grid)) <= EVERY_SIZE_BUDGET and all(reference.nearest(one) == one for one in grid):
                covered.add(place)
                for sizes in grid:
                    self.add_sizes(SWEEP, sizes)
        return covered

    def add_other_values(self, example: Case, observed: Observation) -> None:
        """Adds cases whose values take another branch. Extreme values alone would test nothing but rounding."""
        if not observed.data_freezes:
            return
        reference, paths = self._reference, {observed.path}
        variants = other_values(example.inputs, reference.model.inputs, example.sizes, observed.thresholds)
        for inputs in itertools.islice(variants, MOST_OTHER_VALUES):
            # A branch that raises is the model refusing such values.
            with suppress(InputError), reported_as(InputError, "it fails on other values within the inputs' ranges"):
                seen = observe(reference.call, inputs, reference.device)
                if seen.path not in paths and not _has_nan(seen.outputs):
                    paths.add(seen.path)
                    self.add_inputs(OTHER_VALUES, example.sizes, inputs)
                    self._add_mixed_batch(example, inputs)

    def _add_mixed_batch(self, example: Case, unusual: Arrays) -> None:
        """Adds a batch of usual and unusual rows.

        One unusual row may take a whole batch down its branch, and with it other clients' requests.
        """
        rows = example.sizes.get(BATCH, 1)
        if rows > 1 and all(array.shape[:1] == (rows,) for array in unusual.values()):
            mixed = {name: np.concatenate([example.inputs[name][:1], array[1:]]) for name, array in unusual.items()}
            if not _has_nan(outputs := self._reference.run(mixed, example.sizes)):
                self.cases.append(Case(example.sizes, mixed, outputs, OTHER_VALUES))

    def add_special_values(self, observed: Observation) -> None:
        """Adds cases of special values, each alone and in a batch behind an ordinary row."""
        reference = self._reference
        usual = reference.case_at(small_sizes(reference.dims))
        variants = special_inputs(reference.model, usual.inputs, usual.sizes, observed)
        alone = [case for why, inputs in variants if (case := self._add_special(why, usual, inputs))]
        self._add_mixtures(usual, alone)
        # A sum over a whole input reaches its extremes only at the largest sizes.
        sizes = reference.nearest(
            {dim: usual.sizes[dim] if dim == BATCH else one.max for dim, one in reference.dims.items()}
        )
        if sizes != usual.sizes:
            for why, ends in range_ends(reference.model, reference.inputs_at(sizes), sizes):
                self._add_special(why, dataclasses.replace(usual, sizes=sizes), ends)

    def add_variety(self, outputs: Sequence[str]) -> None:
        """Adds a case on which each of these outputs varies, unless there is one. Raises if none is found."""
        reference = self._reference
        for output in outputs:
            if not are_alike([*self.cases, *self.special, *self.recorded], output):
                continue
            usual = reference.case_at(small_sizes(reference.dims))
            why = f"other values, on which '{output}' varies"
            tried = (self._special_case(why, usual, inputs) for inputs in varied_inputs(reference, usual.sizes))
            found = next((case for case in tried if case and not are_alike([usual, case], output)), None)
            if found is None:
                raise CheckError(
                    f"output '{output}' is the same in every case, and on {TRIES} further inputs, so a check could "
                    "not tell the model from one that ignores its inputs",
                    "Check the checkpoint. If it is right, give the model real 'examples' on which it varies, or leave "
                    "that output out with 'outputs'.",
                    code="variety",
                )
            self.special += [dataclasses.replace(usual, why=SPECIAL + why), found]

    def add_recorded(self, contract: Contract) -> None:
        """Adds the user's recorded requests, and batches that merge some of them with an ordinary row."""
        reference, alike = self._reference, dict[object, list[Case]]()
        self.recorded, self.notes = request_cases(reference, contract)
        fewest = reference.dims[BATCH].min if BATCH in reference.dims else None
        for case in [case for case in self.recorded if case.sizes.get(BATCH, 0) == fewest][:MOST_MIXED_REQUESTS]:
            alike.setdefault(_shapes(case), []).append(case)
        for shapes, cases in alike.items():
            if _shapes(usual := reference.case_at(cases[0].sizes)) == shapes:
                self._add_mixtures(usual, cases)

    def _add_special(self, why: str, usual: Case, inputs: Arrays) -> Case | None:
        if case := self._special_case(why, usual, inputs):
            self.special.append(case)
        return case

    def _special_case(self, why: str, usual: Case, inputs: Arrays) -> Case | None:
        """Inputs on which PyTorch fails, or loses a finite answer, are outside the model's domain."""
        try:
            outputs = self._reference.run(inputs, usual.sizes)
        except InputError:
            return None
        if _has_nan(outputs) or any(
            _has_inf(array) and not _has_inf(usual.outputs.get(name, array)) for name, array in outputs.items()
        ):
            return None
        return Case(usual.sizes, inputs, outputs, SPECIAL + why)

    def _add_mixtures(self, usual: Case, alone: Sequence[Case]) -> None:
        rows, dim = usual.sizes.get(BATCH), self._reference.dims.get(BATCH)
        if not (rows and dim) or any(array.shape[:1] != (rows,) for array in usual.inputs.values()):
            return
        counts = [count for count in range(2, MOST_MIXED + 1) if count * rows in dim.sizes]
        if not counts:
            return
        for start in range(0, len(alone), counts[-1] - 1):
            parts = [usual, *alone[start : start + counts[-1] - 1]]
            parts += [usual] * (next(count for count in counts if count >= len(parts)) - len(parts))
            inputs = {name: np.concatenate([part.inputs[name] for part in parts]) for name in usual.inputs}
            sizes = usual.sizes | {BATCH: rows * len(parts)}
            if merged := self._add_special(MIXED, dataclasses.replace(usual, sizes=sizes), inputs):
                self.mixtures.append(Mixture(merged, parts))

    def add_sweep(self, example: Case, observed: Observation) -> None:
        """Adds cases at as many further sizes as the budget allows."""
        left, cost = SWEEP_BUDGET, cost_of(self._reference, example, observed)
        for sizes in sizes_to_sweep(self._reference.dims, self._reference.project.spec.seed):
            if cost(sizes) <= left and self.add_sizes(SWEEP, sizes):
                left -= cost(sizes)


def usual_runs(reference: ModelReference) -> list[tuple[str, Sizes, int]]:
    """Returns the reason, the sizes and the draw of each case for a Python model or an ensemble."""
    dims, found = reference.dims, dict[str, tuple[str, Sizes, int]]()
    stored = [("file", corners(dims)[1] | sizes) for sizes in reference.reference.stored_sizes(reference.name)]
    for why, wanted in (*sizes_to_check(dims, [], reference.project.spec.seed), *stored):
        sizes = reference.nearest(wanted)
        found.setdefault(repr(sorted(sizes.items())), (why, sizes, 0))
    return [*found.values(), *((STRING, *run) for run in reference.reference.string_runs(reference.name))]


def cost_of(reference: ModelReference, example: Case, observed: Observation) -> Callable[[Sizes], float]:
    """Returns a function that estimates the cost of one case, producers included."""
    project, fixed, elements = reference.project, 0.0, float(example.bytes)  # making and comparing them costs too
    for name in project.lineage(reference.name):
        one, seen = dataclasses.replace(reference, name=name), observed
        if one.model.has_own_code:
            return lambda sizes: math.inf  # there is no telling what it costs
        if name != reference.name:
            seen = observe(one.call, one.example_at(example.sizes).inputs, one.device)
        weights = sum(weight.numel() for weight in one.call.module.parameters())
        fixed += seen.operations * ELEMENTS_PER_OPERATION + weights / 4
        elements += seen.elements
        if program := project.program_of(name):
            elements += ELEMENTS_PER_PROGRAM_BYTE * sum(file.stat().st_size for file in program.files.values())
    return lambda sizes: fixed + elements * math.prod((size or 1) / example.sizes[dim] for dim, size in sizes.items())


def _conditions(seen: Observation) -> dict[Place, tuple[object, ...]]:
    """Returns the outcomes of the conditions on sizes at each place."""
    outcomes: dict[Place, tuple[object, ...]] = {}
    for freeze in (freeze for freeze in seen.freezes if freeze.kind == "size condition"):
        outcomes[freeze.key[0]] = (*outcomes.get(freeze.key[0], ()), freeze.value)
    return outcomes


def _has_one_outcome(traces: Traces, site: Site) -> bool:
    """Whether some condition on that line has not been seen to flip."""
    outcomes: dict[Place, set[object]] = {}
    for _, freeze in traces.freezes():
        if freeze.kind == "size condition" and freeze.site.line == site.line:
            outcomes.setdefault(freeze.key[0], set()).add(freeze.value)
    return any(len(values) == 1 for values in outcomes.values())


def _shapes(case: Case) -> object:
    return tuple(array.shape for array in case.inputs.values())


def _has_nan(arrays: Arrays) -> bool:
    return any(map(has_nan, arrays.values()))


def _has_inf(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isinf(array).any())
