"""Collects the cases that a model's artifact will have to pass."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from triton_builder.core.cases import OTHER_VALUES, SPECIAL, STRING, SWEEP, Array, Arrays, Case
from triton_builder.core.contract import BATCH, Dim, Sizes, corners
from triton_builder.core.errors import InputError
from triton_builder.sources.eager.call import Call
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.reference import ModelReference
from triton_builder.verification.batching import Mixture
from triton_builder.verification.branches import other_values, sizes_at_comparisons
from triton_builder.verification.observer import Observation, observe, observe_trace
from triton_builder.verification.sites import Site
from triton_builder.verification.sizes import sizes_to_check, sizes_to_export, sizes_to_sweep
from triton_builder.verification.special_values import range_ends, small_sizes, special_inputs

MOST_OTHER_VALUES = 64
MOST_MIXED = 8  # requests in one batch
MIXED = "special and ordinary rows in one batch"
# The sweep's budget is counted in tensor elements, not in seconds, so that every machine checks the same sizes.
SWEEP_BUDGET = 1e8
ELEMENTS_PER_OPERATION = 5000
ELEMENTS_PER_PROGRAM_BYTE = 2  # a TorchScript or ONNX file hides its operations, so its size stands in for them


class Coverage:
    """A growing list of cases. Each method adds those of one kind."""

    def __init__(self, reference: ModelReference) -> None:
        self._reference = reference
        self._tried: list[Sizes] = []
        self.cases: list[Case] = []
        self.special: list[Case] = []
        self.mixtures: list[Mixture] = []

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
        one, (all_models, name) = self._reference, (self._reference.reference, self._reference.name)
        fixed = {axis for tensor in one.model.inputs.values() for axis in tensor.shape or () if isinstance(axis, int)}
        for why, sizes in sizes_to_check(one.dims, profiles, one.project.spec.seed, fixed):
            self.add_sizes(why, sizes)
        for sizes in all_models.stored_sizes(name):
            self.add_sizes("file", sizes_to_export(one.dims) | sizes)
        self.cases += [
            dataclasses.replace(all_models.case(name, *run), why=STRING) for run in all_models.string_runs(name)
        ]

    def add_comparisons(self, call: Call, example: Case) -> list[Site]:
        """Adds cases on both sides of each size comparison. Returns the sites where a trace freezes a varying value."""
        reference, frozen = self._reference, list[Site]()
        values: dict[Site, set[object]] = {}

        def trace_at(sizes: Sizes) -> Observation:
            inputs = reference.reference.inputs(reference.name, reference.nearest(sizes), draw=0)
            # In a trace, since libraries often take their short cuts in eager runs only.
            seen = observe_trace(call, inputs, reference.device)
            frozen.extend(freeze.site for freeze in seen.data_freezes)
            numbers = [one for one in seen.freezes if one.origin == "size" and not isinstance(one.value, bool)]
            for site in dict.fromkeys(freeze.site for freeze in numbers):
                values.setdefault(site, set()).add(tuple(freeze.value for freeze in numbers if freeze.site == site))
            return seen

        for site, sizes in sizes_at_comparisons(reference.dims, example.sizes, trace_at):
            self.add_sizes(f"comparison at {site.line}", sizes)
        return frozen + [site for site, seen in values.items() if len(seen) > 1]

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
        variants = special_inputs(reference.model, usual.inputs, usual.sizes, observed.marks)
        alone = [case for why, inputs in variants if (case := self._add_special(why, usual, inputs))]
        self._add_mixtures(usual, alone)
        # A sum over a whole input reaches its extremes only at the largest sizes.
        sizes = reference.nearest(
            {dim: usual.sizes[dim] if dim == BATCH else one.max for dim, one in reference.dims.items()}
        )
        if sizes != usual.sizes:
            inputs = reference.reference.inputs(reference.name, sizes, draw=0)
            for why, ends in range_ends(reference.model, inputs, sizes):
                self._add_special(why, dataclasses.replace(usual, sizes=sizes), ends)

    def _add_special(self, why: str, usual: Case, inputs: Arrays) -> Case | None:
        """Inputs on which PyTorch fails, or loses a finite answer, are outside the model's domain."""
        try:
            outputs = self._reference.run(inputs, usual.sizes)
        except InputError:
            return None
        if _has_nan(outputs) or any(
            _has_inf(array) and not _has_inf(usual.outputs.get(name, array)) for name, array in outputs.items()
        ):
            return None
        self.special.append(case := Case(usual.sizes, inputs, outputs, SPECIAL + why))
        return case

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
        left, (fixed, elements) = SWEEP_BUDGET, _cost(self._reference, example, observed)
        for sizes in sizes_to_sweep(self._reference.dims, self._reference.project.spec.seed):
            cost = fixed + elements * math.prod(size / example.sizes[dim] for dim, size in sizes.items())
            if cost <= left and self.add_sizes(SWEEP, sizes):
                left -= cost


def usual_runs(reference: ModelReference) -> list[tuple[str, Sizes, int]]:
    """Returns the reason, the sizes and the draw of each case for a Python model or an ensemble."""
    dims, found = reference.dims, dict[str, tuple[str, Sizes, int]]()
    stored = [("file", corners(dims)[1] | sizes) for sizes in reference.reference.stored_sizes(reference.name)]
    for why, wanted in (*sizes_to_check(dims, [], reference.project.spec.seed), *stored):
        sizes = reference.nearest(wanted)
        found.setdefault(repr(sorted(sizes.items())), (why, sizes, 0))
    return [*found.values(), *((STRING, *run) for run in reference.reference.string_runs(reference.name))]


def _cost(reference: ModelReference, example: Case, observed: Observation) -> tuple[float, float]:
    """Estimates the cost of one case at the example's sizes, producers included: a fixed part and one that scales."""
    project, fixed, elements = reference.project, 0.0, float(example.bytes)  # making and comparing them costs too
    for name in project.lineage(reference.name):
        one, seen = dataclasses.replace(reference, name=name), observed
        if one.model.has_own_code:
            return math.inf, 0  # there is no telling what it costs
        if name != reference.name:
            seen = observe(one.call, one.example_at(example.sizes).inputs, one.device)
        weights = sum(weight.numel() for weight in one.call.module.parameters())
        fixed += seen.operations * ELEMENTS_PER_OPERATION + weights / 4
        elements += seen.elements
        if program := project.program_of(name):
            elements += ELEMENTS_PER_PROGRAM_BYTE * sum(file.stat().st_size for file in program.files.values())
    return fixed, elements


def _has_nan(arrays: Arrays) -> bool:
    return any(np.isnan(array).any() for array in arrays.values())


def _has_inf(array: Array) -> bool:
    return bool(np.isinf(array).any())
