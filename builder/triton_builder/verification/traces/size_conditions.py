"""Works out, from traces at the ends of each dim, which dims a frozen size or condition follows."""

from collections.abc import Iterator

from triton_builder.core.contract import Sizes
from triton_builder.verification.traces.collection import Trace, Traces
from triton_builder.verification.traces.observation import Freeze


def dims_of(traces: Traces, trace: Trace, freeze: Freeze) -> list[str]:
    """Returns the dims that change the frozen number, or the operands of the frozen comparison."""
    ends = _at_ends(traces, trace, freeze)
    return list(dict.fromkeys(dim for dim, _, other in ends if _state(other) != _state(freeze)))


def is_solved(traces: Traces, trace: Trace, freeze: Freeze) -> bool:
    """Whether the sizes at which a condition flips were computed, so that if none was found it holds throughout."""
    if freeze.derivation.gap is None or not _has_fixed_remainders(traces, trace, freeze):
        return False
    if not freeze.derivation.is_equality or len(dims_of(traces, trace, freeze)) <= 2:
        return True
    # With more dims nothing is solved, but the operands may be apart even where they are closest.
    closest: Sizes = dict(trace.sizes)
    for dim, size, other in _at_ends(traces, trace, freeze):
        if _gap(other) * _gap(freeze) < _gap(freeze) ** 2:
            closest[dim] = size
    there = [other for other in traces.at(closest).seen.freezes if other.key == freeze.key]
    return bool(there) and _gap(there[0]) * _gap(freeze) > 0


def _has_fixed_remainders(traces: Traces, trace: Trace, freeze: Freeze) -> bool:
    """Whether each step of a dim moves every dividend by a multiple of its divisor."""
    for dim, size, other in _at_ends(traces, trace, freeze):
        steps = (size - trace.sizes[dim]) / traces.reference.dims[dim].step
        for here, there in zip(freeze.derivation.remainders, other.derivation.remainders, strict=False):
            if here[1] != there[1] or (there[0] - here[0]) / steps % here[1]:
                return False
    return True


def _at_ends(traces: Traces, trace: Trace, freeze: Freeze) -> Iterator[tuple[str, int, Freeze]]:
    """Yields the same conversion with each dim alone at each of its ends."""
    for name, dim in traces.reference.dims.items():
        for end in (traces.at(trace.sizes | {name: size}) for size in {dim.min, dim.max} - {trace.sizes[name]}):
            if end.sizes[name] != trace.sizes[name]:
                yield from ((name, end.sizes[name], other) for other in end.seen.freezes if other.key == freeze.key)


def _gap(freeze: Freeze) -> float:
    return freeze.derivation.gap or 0


def _state(freeze: Freeze) -> str:
    return repr((freeze.value, freeze.derivation))
