"""What watching one run of a model shows."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from triton_builder.core.cases import Arrays
from triton_builder.core.evidence import FrozenKind
from triton_builder.verification.traces.conversions import Key
from triton_builder.verification.traces.graphs import fingerprint
from triton_builder.verification.traces.sites import Site

Operands = dict[tuple[Site, int], tuple[float, float]]


@dataclass(frozen=True)
class Derivation:
    """How a size, or a condition on sizes, was computed."""

    remainders: tuple[tuple[float, float], ...] = ()  # the dividend and the divisor of each one on the way
    gap: float | None = None  # the difference of the operands, if it is a comparison
    is_equality: bool = False


@dataclass(frozen=True)
class Freeze:
    """A tensor that became a Python value, which a trace records as a constant."""

    site: Site
    key: Key
    kind: FrozenKind
    value: object
    numbers: tuple[float, ...]  # those that the code there names, and may compare it with
    derivation: Derivation


@dataclass(frozen=True)
class Mark:
    """A number that the model compares data with, clamps it to, divides it by or looks it up at."""

    value: float
    is_float: bool  # whether that data is


TableShape = tuple[int, ...] | None  # None stands for any table that is no weight


@dataclass
class Tables:
    """The shapes of the tables that a model indexes by its data."""

    strict: set[TableShape] = field(default_factory=set)  # a negative index is an error, as for an embedding
    wrapping: set[TableShape] = field(default_factory=set)  # it counts from the end, as in table[index]

    def refuses_negative(self, shape: TableShape) -> bool:
        return shape in self.strict and shape not in self.wrapping


@dataclass
class Observation:
    outputs: Arrays = field(default_factory=dict)
    freezes: list[Freeze] = field(default_factory=list)
    # By site and by how often it had been reached: a size-like value, and what it was compared with or divided by.
    comparisons: Operands = field(default_factory=dict)
    remainders: Operands = field(default_factory=dict)
    guesses: Operands = field(default_factory=dict)  # comparisons that Python may make
    thresholds: list[float] = field(default_factory=list)  # numbers that data was compared with
    marks: list[Mark] = field(default_factory=list)
    handles_nan: bool = False  # it tests its data for NaN, or replaces NaN
    data_outputs: set[str] = field(default_factory=set)  # those that are computed from the inputs' values
    tables: Tables = field(default_factory=Tables)
    failure: str | None = None  # why the run broke off, so that the rest was not seen
    out_of_range: tuple[Literal["overflows", "underflows"], Site] | None = None  # the first fp16 result that did
    path: int = 0  # a hash of the operations and their Python arguments: all that a trace would record
    traced: Any = None  # the trace, if it froze anything
    refused: bool = False  # the model raised an error of its own, straight after a forced value
    operations: int = 0
    working_sets: list[int] = field(default_factory=list)  # by operation: the bytes of its activations
    elements: int = 0  # written, with 32 multiply-adds counted as one more

    @functools.cached_property
    def graph(self) -> int | None:
        """A hash of the operations that the trace's outputs need, whatever their sizes. It is slow to compute."""
        traced, self.traced = self.traced, None
        return None if traced is None else fingerprint(traced.inlined_graph)

    @property
    def data_freezes(self) -> list[Freeze]:
        return [freeze for freeze in self.freezes if freeze.kind == "data"]
