"""Decides whether each Python value that a trace froze is right for every input of the contract."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
from torch.utils._pytree import tree_map

from triton_builder.core.cases import Case
from triton_builder.core.contract import BATCH, describe
from triton_builder.core.errors import CheckError, InputError, suggest
from triton_builder.core.evidence import FrozenKind, FrozenValue, FrozenVerdict
from triton_builder.verification.traces.collection import Trace, Traces
from triton_builder.verification.traces.conversions import Key, Place
from triton_builder.verification.traces.observation import Freeze
from triton_builder.verification.traces.sites import Site
from triton_builder.verification.traces.size_conditions import dims_of, is_solved

MOST_FORCED = 256  # traces for one model; what is not settled by then stays open
MOST_NESTED = 3
MOST_TRACED_CASES = 96


@dataclass(frozen=True)
class Finding:
    site: Site
    kind: FrozenKind
    verdict: FrozenVerdict | None  # None if it is open: another value could change the answer, and no case shows how
    guardable: tuple[Key, ...] = ()  # its open conversions, if the artifact could check them all

    def as_record(self) -> FrozenValue:
        return FrozenValue(line=self.site.line, kind=self.kind, verdict=self.verdict or "guarded")


class FrozenValues:
    """Settles a frozen value by forcing others in its place, or by finding checked cases that had them."""

    def __init__(self, traces: Traces, unusual: Sequence[Case], every_size: Collection[Place]) -> None:
        """`unusual` are the cases most likely to take another branch. `every_size` were checked at all their sizes."""
        self._traces, self._unusual, self._every_size = traces, unusual[:MOST_TRACED_CASES], every_size
        self._accepted = traces.reference.model.accept_frozen
        self._budget, self._harmless = MOST_FORCED, dict[object, bool]()

    def require_seen(self) -> None:
        """Raises if a trace broke off, since what it would have frozen further on is then unknown."""
        if broken := next((trace for trace in self._traces if trace.seen.failure and trace.case is None), None):
            raise CheckError(
                f"what a trace freezes could not be studied at {describe(broken.sizes)}: {broken.seen.failure}",
                "Make the module scriptable, or try another format.",
            )

    def may_hide_a_branch(self) -> bool:
        """Whether data or a varying size becomes a Python value that has an effect. Sizes' conditions are solved."""
        findings = self._findings(next(iter(self._traces), None), {"data", "noise", "size"})
        return any(finding.verdict not in ("no effect", "accepted") for finding in findings)

    def settle(self, example: Case, kinds: Collection[FrozenKind]) -> list[Finding]:
        """Returns what is known of each value of these kinds that an export on the example freezes."""
        if not any(freeze.kind in kinds for _, freeze in self._traces.freezes()):
            return []
        own = self._traces.of(example)
        if any(finding.verdict is None for finding in self._findings(own, kinds)):
            for case in self._unusual:
                self._traces.of(case)
        return self._findings(own, kinds)

    def why_rows_may_meet(self, example: Case) -> str | None:
        """Returns a reason if one test of the data decides for a whole batch, and no case showed its other outcome.

        A route that keeps the branch is right for each request, and one request could still change another's answer.
        """
        traces = self._traces
        lines = [one.site.line for one in self.settle(example, ["data"]) if one.verdict is None and one.guardable]
        for line in lines:
            fewest = traces.at(example.sizes | {BATCH: traces.reference.dims[BATCH].min})
            tests = [
                [one for one in trace.seen.freezes if one.site.line == line and isinstance(one.value, bool)]
                for trace in (traces.of(example), fewest)
            ]
            if tests[0] and len(tests[0]) == len(tests[1]):  # a loop over the rows tests each alone
                return f"the branch at {line} is taken for a whole batch, and no case showed whether rows then mix"
        return None

    def add(self, case: Case) -> None:
        """Takes a checked case as evidence."""
        self._traces.of(case)

    def require_known_lines(self) -> None:
        """Refuses an accepted line that freezes nothing, as when an edit has moved the one that was meant."""
        if any(line not in self._lines() for line in self._accepted):
            for case in self._unusual:
                self.add(case)
        for line in (line for line in self._accepted if line not in self._lines()):
            hint = suggest(line, self._lines()) if self._lines() else "no line does."
            raise InputError(f"accept_frozen: {line} turns no tensor into a Python value; {hint}")

    def _lines(self) -> list[str]:
        return list(dict.fromkeys(line for _, freeze in self._traces.freezes() for line in freeze.site.lines))

    def _findings(self, own: Trace | None, kinds: Collection[FrozenKind]) -> list[Finding]:
        # Each place is judged in the first trace that reaches it. Those of other branches may hide further ones.
        places: dict[Place, tuple[Trace, list[Freeze]]] = {}
        for trace in sorted(self._traces, key=lambda trace: trace is not own):
            for freeze in (freeze for freeze in trace.seen.freezes if freeze.kind in kinds):
                first, freezes = places.setdefault(freeze.key[0], (trace, []))
                if first is trace:
                    freezes.append(freeze)
        findings = (self._judge(trace, freezes, is_exported=trace is own) for trace, freezes in places.values())
        return [finding for finding in findings if finding]

    def _judge(self, trace: Trace, freezes: list[Freeze], *, is_exported: bool) -> Finding | None:
        """Returns None for a value that no input of the contract changes."""
        site, kind, had = freezes[0].site, freezes[0].kind, self._values_had(freezes[0])
        if kind == "size" and not any(dims_of(self._traces, trace, freeze) for freeze in freezes):
            return None
        if kind == "size condition":
            if len(set().union(*had.values())) > 1:
                return Finding(site, kind, "other values checked")
            if all(is_solved(self._traces, trace, freeze) for freeze in freezes):
                return None
        if freezes[0].key[0] in self._every_size:
            return Finding(site, kind, "every size checked")
        are_sets = all(map(self._is_checked_set, freezes))
        verdict: FrozenVerdict = "other values checked" if are_sets else "no effect"
        for turn in itertools.zip_longest(*map(_larger_sets if are_sets else _other_values, freezes)):
            values = {freeze.key: value for freeze, value in zip(freezes, turn, strict=True) if value is not None}
            if self._is_harmless(trace, values):
                continue
            verdict = "other values checked"
            # With the same noise in every case, a random value's other outcomes are never checked.
            unseen = {key: value for key, value in values.items() if kind == "noise" or repr(value) not in had[key]}
            if unseen and not self._is_harmless(trace, unseen, like_any_case=kind != "noise"):
                if set(site.lines) & set(self._accepted):
                    return Finding(site, kind, "accepted")
                is_constant = all(len(had[key]) == 1 for key in unseen)
                can_guard = is_exported and is_constant and kind in ("data", "size condition")
                return Finding(site, kind, None, tuple(unseen) if can_guard else ())
        return Finding(site, kind, verdict)

    def _is_checked_set(self, freeze: Freeze) -> bool:
        """Whether it lists the values that occur, as of the experts that got a token, and a subset was checked.

        The trace is then right unless a further value can occur.
        """
        lists = [other.value for _, other in self._traces.freezes() if other.key == freeze.key]
        sets = [set(one) for one in lists if _is_set(one)]
        return len(sets) == len(lists) and _is_set(freeze.value) and any(one < set(freeze.value) for one in sets)

    def _values_had(self, like: Freeze) -> dict[Key, set[str]]:
        had: dict[Key, set[str]] = {}
        for _, freeze in self._traces.freezes():
            if freeze.key[0] == like.key[0]:
                had.setdefault(freeze.key, set()).add(repr(freeze.value))
        if like.kind == "size condition":  # two layers may differ without either of them flipping
            return had if any(len(values) > 1 for values in had.values()) else {key: {""} for key in had}
        return had

    def _is_harmless(self, trace: Trace, values: Mapping[Key, object], *, like_any_case: bool = False) -> bool:
        """Whether with these values the model raises an error of its own, or computes what it does without them."""
        graphs = frozenset(one.seen.graph for one in (self._traces if like_any_case else [trace])) - {None}
        if (question := (id(trace), repr(values), graphs)) not in self._harmless:
            known = {freeze.key[0] for freeze in trace.seen.freezes}
            self._harmless[question] = self._explore(trace, values, graphs, known, MOST_NESTED)
        return self._harmless[question]

    def _explore(
        self, trace: Trace, values: Mapping[Key, object], graphs: Collection[int | None], known: set[Place], depth: int
    ) -> bool:
        if not (self._budget and depth):
            return False
        self._budget -= 1
        seen = self._traces.forced(trace, values)
        if not (seen.refused or seen.graph in graphs):
            return False
        # In `if a and b`, forcing the first condition only leads to the second.
        new = [freeze for freeze in seen.freezes if freeze.key[0] not in known and not freeze.key[1]]
        known = known | {freeze.key[0] for freeze in new}
        return all(
            self._explore(trace, {**values, freeze.key: value}, graphs, known, depth - 1)
            for freeze in new
            for value in itertools.islice(_other_values(freeze), 3)
        )


def _is_set(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(item) is int for item in value) and value == sorted(set(value))


def _larger_sets(freeze: Freeze) -> Iterator[object]:
    assert _is_set(freeze.value)
    near = (item + step for item in freeze.value for step in (1, -1))
    further = dict.fromkeys([*near, 0, *(int(number) for number in freeze.numbers if math.isfinite(number))])
    return ([item, *freeze.value] for item in further if item >= 0 and item not in freeze.value)


def _other_values(freeze: Freeze) -> Iterator[object]:
    """Yields values to force, the nearest first: a number that serves as a size then shows before it gets large."""
    value = freeze.value
    if isinstance(value, bool):
        yield not value
        return
    if isinstance(value, list | np.ndarray):
        yield tree_map(lambda item: not item if isinstance(item, bool) else item + 1, value)
        yield from (
            tree_map(lambda item, to=to: type(item)(to) if np.isscalar(item) else item * 0 + to, value)
            for to in dict.fromkeys([0, *filter(math.isfinite, freeze.numbers)])
        )
        return
    if isinstance(value, int | float):
        named = [number + step for number in freeze.numbers for step in (0, 1, -1)]
        numbers = (type(value)(number) for number in (value + 1, 0, *named, 2 * value + 1) if math.isfinite(number))
        yield from (
            number
            for number in dict.fromkeys(numbers)
            if number != value and (number >= 0 or value < 0 or isinstance(value, float))
        )
