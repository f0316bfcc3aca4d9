"""Gets to know a model in eager PyTorch, and gathers the cases that its artifact will have to pass."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from triton_builder.core.cases import OTHER_VALUES, STRING, SWEEP, Arrays, Case, rows_of
from triton_builder.core.contract import BATCH, Sizes, describe
from triton_builder.core.errors import CheckError, InputError
from triton_builder.sources.eager.call import Call
from triton_builder.sources.eager.precision import require_used
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.reference import Reference
from triton_builder.spec.project import Project
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.verification.branches import other_values, sizes_at_comparisons
from triton_builder.verification.compare import Limit, Mismatch, compare, usual_scales
from triton_builder.verification.discovery import discover_contract, why_rows_differ, why_unbatchable
from triton_builder.verification.observer import Observation, observe
from triton_builder.verification.repetition import require_repeat
from triton_builder.verification.sites import Site
from triton_builder.verification.sizes import sizes_to_check, sizes_to_export, sizes_to_sweep

log = logging.getLogger(__name__)

MOST_OTHER_VALUES = 64
LOUD = 1000
# The sweep's budget is counted in tensor elements, not in seconds, so that every machine checks the same sizes.
SWEEP_BUDGET = 1e8
ELEMENTS_PER_OPERATION = 5000
ELEMENTS_PER_PROGRAM_BYTE = 2  # a TorchScript or ONNX file hides its operations, so its size stands in for them


class Survey:
    def __init__(self, project: Project, reference: Reference, name: str, replayed: Case | None = None) -> None:
        self._project, self._reference, self._name = project, reference, name
        self.model, self.dims = project.spec.models[name], project.dims(name)
        self._original, self.device = reference.call(name), reference.device
        self.call = self._original  # what gets exported
        self.is_program = project.program_of(name) is not None  # with no Python to watch
        self.cases: list[Case] = []
        self._tried: list[Sizes] = []
        log.info("%s: running PyTorch", name)
        self._require_finite_weights()
        if replayed:
            self.cases.append(
                dataclasses.replace(replayed, outputs=self._run(replayed.inputs, replayed.sizes), why="replay")
            )
        fixed = {axis for tensor in self.model.inputs.values() for axis in tensor.shape or () if isinstance(axis, int)}
        for why, sizes in sizes_to_check(self.dims, project.profiles(name), project.spec.seed, fixed):
            self._add(why, sizes)
        for sizes in reference.stored_sizes(name):
            self._add("file", sizes_to_export(self.dims) | sizes)
        self.cases += [
            dataclasses.replace(reference.case(name, *run), why=STRING) for run in reference.string_runs(name)
        ]
        self.example = self.example_at(sizes_to_export(self.dims))
        discover_contract(self.dims, self.cases)  # its refusals are clearer than those of what follows
        self.observed = self._observe_repeat()
        # Where data, or a size that varies, leaves for Python: no sampling can be sure to find what happens there.
        self.blind_spots: list[Site] = []
        if not self.is_program:
            self.blind_spots = self._add_comparisons(self.call)
            self._add_other_values()
        self._add_sweep()
        if self.model.prepare:
            # Only now that the answers are in: a hook may patch a class, and with it the untouched module.
            self.call = reference.prepared(name)
            self._require_same_when_prepared()
            self.blind_spots = [] if self.is_program else self._add_comparisons(self.call)
        if self.model.precision in ("fp16", "bf16") and not self.is_program:
            runs = (functools.partial(self.call, to_tensors(case.inputs, self.device)) for case in self.cases)
            require_used(self.call.module, self.model.keep_fp32, runs)
        self.contract = discover_contract(self.dims, [*self.cases, self.example])
        self.limit = Limit(project.tolerance(name), usual_scales(self.cases))
        self._row_tolerance = min(self.limit.tolerance, DEFAULT_TOLERANCE["fp32"])
        self.unbatchable = why_unbatchable(self.contract, self.cases, self._run, self._row_tolerance)
        self.unbatchable = self.unbatchable or self.why_neighbours_matter(
            lambda one: self._run(one, self.example.sizes)
        )

    def case_at(self, sizes: Sizes) -> Case:
        return self._reference.case(self._name, sizes)

    def example_at(self, sizes: Sizes) -> Case:
        """With other values than any case has, so that one baked into an export is noticed."""
        return self._reference.case(self._name, sizes, draw=1)

    def trace(self, inputs: Arrays, call: Call | None = None) -> Observation:
        try:
            with reported_as(CheckError, "it cannot be traced"):
                return observe(call or self.call, inputs, self.device, tracing=True)
        except (CheckError, InputError) as error:  # the export will report it, if no other route holds
            log.debug("%s: %s", self._name, error)
            return Observation()

    def _run(self, inputs: Arrays, sizes: Sizes) -> Arrays:
        return self._reference.run(self._name, inputs, sizes)

    def _add(self, why: str, sizes: Sizes) -> bool:
        sizes = self._reference.nearest(self._name, sizes)
        if is_new := sizes not in self._tried:
            self._tried.append(sizes)
            self.cases.append(dataclasses.replace(self.case_at(sizes), why=why))
        return is_new

    def _require_finite_weights(self) -> None:
        module = self.call.module
        suspects = [(name, weight) for name, weight in module.named_parameters() if not weight.sum().isfinite()]
        broken = [name for name, weight in suspects if not weight.isfinite().all()]  # a sum is quick, but can overflow
        broken += [name for name, buffer in module.named_buffers() if buffer.isnan().any()]  # a mask may hold -inf
        if broken:
            raise InputError(
                f"the weight '{broken[0]}' is not finite: it holds NaN or infinite values",
                "Training may have diverged; take an earlier checkpoint.",
            )

    def _observe_repeat(self) -> Observation:
        """Watches the example run. It and the first case must give their answers again, after all the others."""
        with reported_as(CheckError, "it fails on an input that it took before"):
            observed = observe(self._original, self.example.inputs, self.device)
        for case in (self.example, self.cases[0]):
            require_repeat(case, self._run(case.inputs, case.sizes))
        return observed

    def _require_same_when_prepared(self) -> None:
        with reported_as(CheckError, f"the module fails after {self.model.prepare}"):
            outputs = to_arrays(self.call(to_tensors(self.example.inputs, self.device)))
        try:
            compare(outputs, self.example.outputs, self._project.tolerance(self._name))
        except Mismatch as mismatch:
            raise CheckError(
                f"{self.model.prepare} changes the module's answers: at {describe(self.example.sizes)}, {mismatch}",
                "A hook may change how they are computed. To change what they are, do that in the factory.",
            ) from None

    def _add_comparisons(self, call: Call) -> list[Site]:
        """Returns the blind spots."""
        values: dict[Site, set[object]] = {}
        blind_spots: list[Site] = []

        def trace_at(sizes: Sizes) -> Observation:
            inputs = self._reference.inputs(self._name, self._reference.nearest(self._name, sizes), draw=0)
            seen = self.trace(inputs, call)
            # As seen in a trace: libraries often take their short cuts in eager runs only.
            blind_spots.extend(freeze.site for freeze in seen.data_freezes)
            numbers = [
                freeze for freeze in seen.freezes if freeze.origin == "size" and not isinstance(freeze.value, bool)
            ]
            for site in dict.fromkeys(freeze.site for freeze in numbers):
                values.setdefault(site, set()).add(tuple(freeze.value for freeze in numbers if freeze.site == site))
            return seen

        for site, sizes in sizes_at_comparisons(self.dims, self.example.sizes, trace_at):
            self._add(f"comparison at {site.line}", sizes)
        return blind_spots + [site for site, seen in values.items() if len(seen) > 1]

    def _add_other_values(self) -> None:
        """Only values that do take another branch become cases: extremes alone would test nothing but rounding."""
        if not self.observed.data_freezes:
            return
        paths, example = {self.observed.path}, self.example
        variants = other_values(example.inputs, self.model.inputs, example.sizes, self.observed.thresholds)
        for inputs in itertools.islice(variants, MOST_OTHER_VALUES):
            # A branch that raises is the model refusing such values.
            with suppress(InputError), reported_as(InputError, "it fails on other values within the inputs' ranges"):
                seen = observe(self._original, inputs, self.device)
                if seen.path not in paths and not _has_nan(seen.outputs):
                    paths.add(seen.path)
                    self.cases.append(Case(example.sizes, inputs, self._run(inputs, example.sizes), OTHER_VALUES))
                    self._add_mixed_batch(inputs)

    def _add_mixed_batch(self, unusual: Arrays) -> None:
        """One unusual row may take a whole batch down its branch, and with it other clients' requests."""
        example, rows = self.example, self.example.sizes.get(BATCH, 1)
        if rows > 1 and all(array.shape[:1] == (rows,) for array in unusual.values()):
            mixed = {name: np.concatenate([example.inputs[name][:1], array[1:]]) for name, array in unusual.items()}
            outputs = self._run(mixed, example.sizes)
            if not _has_nan(outputs):
                self.cases.append(Case(example.sizes, mixed, outputs, OTHER_VALUES))

    def why_neighbours_matter(self, run: Callable[[Arrays], Arrays]) -> str | None:
        """Whether the first rows' answer changes beside other rows, in PyTorch or in an artifact.

        A statistic of the whole batch, such as a clamped maximum, may show only beside much larger values.
        """
        example, rows = self.example, slice(self.dims[BATCH].min)
        inputs, others = dict(example.inputs), self.case_at(example.sizes).inputs
        for name, array in example.inputs.items():
            declared, rest = self.model.inputs[name], (others[name] if others[name].shape == array.shape else array)
            if array.dtype.kind == "f" and not declared.mask:
                bounds = declared.range_at(example.sizes) or (-LOUD, LOUD)
                rest = np.clip(rest.astype(np.float64) * LOUD, *bounds).astype(array.dtype)
            inputs[name] = np.concatenate([array[rows], rest[rows.stop :]])
        try:
            usual, outputs = run(example.inputs), run(inputs)
        except (CheckError, InputError):  # the model refuses such values
            return None
        return why_rows_differ(usual, rows, rows_of(outputs, rows), self._row_tolerance)

    def _add_sweep(self) -> None:
        left = SWEEP_BUDGET
        for sizes in sizes_to_sweep(self.dims, self._project.spec.seed):
            fixed, elements = self._cost
            cost = fixed + elements * math.prod(size / self.example.sizes[dim] for dim, size in sizes.items())
            if cost <= left and self._add(SWEEP, sizes):
                left -= cost

    @functools.cached_property
    def _cost(self) -> tuple[float, float]:
        """Of one case at the example's sizes, producers included: what any size costs, and what grows with it."""
        fixed, elements = 0.0, float(self.example.bytes)  # making and comparing them costs too
        for name in self._project.lineage(self._name):
            if self._project.spec.models[name].format == "python":
                return math.inf, 0  # there is no telling what it costs
            call, seen = self._reference.call(name), self.observed
            if name != self._name:
                seen = observe(call, self._reference.case(name, self.example.sizes, draw=1).inputs, self.device)
            fixed += (
                seen.operations * ELEMENTS_PER_OPERATION
                + sum(weight.numel() for weight in call.module.parameters()) / 4
            )
            elements += seen.elements
            if program := self._project.program_of(name):
                elements += ELEMENTS_PER_PROGRAM_BYTE * sum(file.stat().st_size for file in program.files.values())
        return fixed, elements


def _has_nan(arrays: Arrays) -> bool:
    return any(np.isnan(array).any() for array in arrays.values())
