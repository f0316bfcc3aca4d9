"""Makes requests from a model's recorded cases: real inputs, with PyTorch's answers where there are any."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from triton_builder.core.axes import dims_in, is_known, size_of
from triton_builder.core.cases import Array, Arrays, Case, sequences_in
from triton_builder.core.contract import BATCH, Sizes, Tensor, describe
from triton_builder.core.errors import InputError, suggest
from triton_builder.core.manifest import Manifest
from triton_builder.verification.served import compare_served

VARIANTS = 4  # of each size, so that a server which mixes up requests is noticed


@dataclass(frozen=True)
class Payload:
    sizes: Sizes
    inputs: Arrays
    answers: Arrays | None  # PyTorch's, to the whole case that the rows come from
    rows: Sequence[int] | None = None

    def require_right(self, got: Arrays, idle: Arrays, manifest: Manifest) -> None:
        """Raises Mismatch for a wrong answer. As in validation, the error is relative to the whole case, not a row."""
        want = self.answers or idle
        fitting = all(name in got and got[name].shape[1:] == array.shape[1:] for name, array in want.items())
        if not (self.answers and self.rows and fitting and all(len(got[name]) == len(self.rows) for name in want)):
            compare_served(got, want if not self.rows or not self.answers else _take(want, self.rows), manifest)
            return
        count = len(next(iter(want.values())))
        for start in range(0, len(self.rows), count):
            patched = {name: array.copy() for name, array in want.items()}
            for name, array in patched.items():
                array[self.rows[start : start + count]] = got[name][start : start + count]
            compare_served(patched, want, manifest)


def sizes_to_send(manifest: Manifest, sweeps: Mapping[str, Sequence[int]]) -> list[Sizes]:
    """Returns every combination of the swept sizes. Other dims are at their opt, and the batch at its min."""
    dims = manifest.contract.for_clients.dims
    for name, sizes in sweeps.items():
        if name in dims and (outside := [size for size in sizes if size not in dims[name].sizes]):
            dim = dims[name]
            steps = f" in steps of {dim.step}" if dim.step > 1 else ""
            raise InputError(f"{manifest.name} takes {name} from {dim.min} to {dim.max}{steps}, not {outside[0]}")
    choices = [sweeps.get(name) or [dim.min if name == BATCH else dim.opt] for name, dim in dims.items()]
    return [dict(zip(dims, sizes, strict=True)) for sizes in itertools.product(*choices)]


def require_known_dims(manifests: Sequence[Manifest], sweeps: Mapping[str, Sequence[int]]) -> None:
    known = {name: None for manifest in manifests for name in manifest.contract.for_clients.dims}
    for name in [name for name in sweeps if name not in known]:
        raise InputError(f"no model has the dim '{name}'; {suggest(name, known)}")


def recorded_sizes(manifest: Manifest, cases: Sequence[Case], batches: Sequence[int]) -> list[Sizes]:
    smallest = [manifest.contract.dims[BATCH].min] if BATCH in manifest.contract.dims else []
    batches = (batches or smallest) if manifest.max_batch_size else ()
    found = [case.sizes | {BATCH: batch} for case in cases for batch in batches] or [case.sizes for case in cases]
    return list({describe(sizes): sizes for sizes in found}.values())


def payloads_at(manifest: Manifest, cases: Sequence[Case], sizes: Sizes) -> list[Payload]:
    """Returns the payloads for these sizes. `cases` must be in the form that clients see."""
    if manifest.contract.state:
        return _sequence_at(manifest, cases, sizes)
    free = {BATCH} if manifest.max_batch_size else set()
    exact = [case for case in cases if all(size == sizes[dim] for dim, size in case.sizes.items() if dim not in free)]
    case = max(exact, key=lambda case: case.sizes.get(BATCH, 0)) if exact else _stretched(manifest, cases, sizes, free)
    if not free:
        return [Payload(sizes, case.inputs, case.outputs or None)]
    count = case.sizes[BATCH]
    turns = ([(first + row) % count for row in range(sizes[BATCH])] for first in range(min(count, VARIANTS)))
    return [Payload(sizes, _take(case.inputs, rows), case.outputs or None, rows) for rows in turns]


def swept_payloads(manifest: Manifest, cases: Sequence[Case], sizes: Sizes, swept: Collection[str]) -> list[Payload]:
    """Like `payloads_at`. If the user chose no size and the usual ones cannot be made, the largest case's are sent."""
    try:
        return payloads_at(manifest, cases, sizes)
    except InputError:
        if manifest.contract.state or (set(swept) - {BATCH}) & sizes.keys():
            raise
    own = max(cases, key=lambda case: case.bytes).sizes
    return payloads_at(manifest, cases, own | ({BATCH: sizes[BATCH]} if manifest.max_batch_size else {}))


def varied_sequence(manifest: Manifest, cases: Sequence[Case]) -> list[Payload]:
    """Returns the recorded sequence whose chunks have the most sizes."""
    sequences = (_as_payloads(manifest, sequence) for sequence in sequences_in(cases))
    return max(sequences, key=lambda payloads: len({describe(payload.sizes) for payload in payloads}))


def _sequence_at(manifest: Manifest, cases: Sequence[Case], sizes: Sizes) -> list[Payload]:
    """Returns the requests of a sequence whose chunks have these sizes."""
    sequences = [_as_payloads(manifest, sequence) for sequence in sequences_in(cases)]
    if exact := [payloads for payloads in sequences if all(payload.sizes == sizes for payload in payloads)]:
        return max(exact, key=len)
    if manifest.contract.growing:
        known = sorted({describe(one[0].sizes) for one in sequences if all(step.sizes == one[0].sizes for step in one)})
        raise InputError(
            f"{manifest.name}'s state grows, and no sequence was recorded at {describe(sizes)}",
            f"Choose from the recorded sizes with --dim: {'; '.join(known)}.",
        )
    return [Payload(sizes, _stretched(manifest, cases, sizes, set()).inputs, None)] * max(map(len, sequences))


def _as_payloads(manifest: Manifest, sequence: Sequence[Case]) -> list[Payload]:
    dims = manifest.contract.for_clients.dims
    return [Payload({dim: case.sizes[dim] for dim in dims}, case.inputs, case.outputs) for case in sequence]


def _take(arrays: Arrays, rows: Sequence[int]) -> Arrays:
    return {name: array[list(rows)] for name, array in arrays.items()}


def _stretched(manifest: Manifest, cases: Sequence[Case], sizes: Sizes, free: set[str]) -> Case:
    """Tiles a smaller case up to these sizes. Cropping a larger one could leave a length input past the end."""
    fixed = {dim: size for dim, size in sizes.items() if dim not in free}
    inputs = manifest.contract.for_clients.inputs
    named = {dim for tensor in inputs for axis in tensor.shape for dim in dims_in(axis)}

    def can_grow(case: Case) -> bool:
        moved = {dim for dim, size in fixed.items() if case.sizes[dim] != size}
        return moved <= named <= sizes.keys() and all(0 < case.sizes[dim] < fixed[dim] for dim in moved)

    if not (smaller := list(filter(can_grow, cases))):
        known = sorted({describe({dim: case.sizes[dim] for dim in fixed}) for case in cases})
        raise InputError(
            f"{manifest.name} has no recorded input that can be stretched to {describe(fixed)}",
            f"Choose from the recorded sizes with --dim: {'; '.join(known)}.",
        )
    case = max(smaller, key=lambda case: (math.prod(case.sizes[dim] for dim in fixed), case.sizes.get(BATCH, 0)))
    return Case(
        case.sizes | fixed, {tensor.name: _repeat(case.inputs[tensor.name], tensor, fixed) for tensor in inputs}, {}
    )


def _repeat(array: Array, tensor: Tensor, sizes: Sizes) -> Array:
    for index, axis in tensor.dynamic_axes.items():
        if is_known(axis, sizes):
            array = array.take(np.arange(size_of(axis, sizes)), index, mode="wrap")
    return array
