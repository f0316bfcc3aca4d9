"""Traces a model on several inputs, and keeps what each trace froze."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from triton_builder.core.cases import Arrays, Case
from triton_builder.core.contract import Sizes
from triton_builder.sources.eager.call import Call
from triton_builder.sources.reference import ModelReference
from triton_builder.verification.traces.conversions import Key
from triton_builder.verification.traces.observation import Freeze, Observation
from triton_builder.verification.traces.observer import observe_trace


@dataclass(frozen=True)
class Trace:
    sizes: Sizes
    seen: Observation
    case: Case | None  # None for the usual values at these sizes, which are quicker to make again than to keep


class Traces:
    def __init__(self, reference: ModelReference, call: Call) -> None:
        self.reference, self._call = reference, call
        self._made: dict[object, Trace] = {}

    def __iter__(self) -> Iterator[Trace]:
        return iter(list(self._made.values()))

    def __len__(self) -> int:
        return len(self._made)

    def at(self, sizes: Sizes) -> Trace:
        sizes = self.reference.nearest(sizes)
        return self._trace(frozenset(sizes.items()), sizes, None)

    def of(self, case: Case) -> Trace:
        return self._trace(id(case), case.sizes, case)

    def forced(self, trace: Trace, values: Mapping[Key, object]) -> Observation:
        """Traces the same inputs again, with other values at some conversions."""
        with _attributes_restored(self._call.module):
            return observe_trace(self._call, self._inputs(trace.sizes, trace.case), self.reference.device, values)

    def freezes(self) -> Iterator[tuple[Trace, Freeze]]:
        return ((trace, freeze) for trace in self for freeze in trace.seen.freezes)

    def _trace(self, name: object, sizes: Sizes, case: Case | None) -> Trace:
        if name not in self._made:
            seen = observe_trace(self._call, self._inputs(sizes, case), self.reference.device)
            self._made[name] = Trace(sizes, seen, case)
        return self._made[name]

    def _inputs(self, sizes: Sizes, case: Case | None) -> Arrays:
        return case.inputs if case else self.reference.inputs_at(sizes)


@contextmanager
def _attributes_restored(module: torch.nn.Module) -> Iterator[None]:
    """A branch that was forced may store something, such as a table for a size that never came."""
    tables = [vars(part) for part in module.modules()]
    tables += [part._buffers for part in module.modules() if isinstance(part._buffers, dict)]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
