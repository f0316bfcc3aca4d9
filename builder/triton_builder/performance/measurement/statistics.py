"""Decides when a run's measurement windows are stable, and computes their statistics."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_builder.performance.measurement.generator import Sample
from triton_builder.performance.measurement.results import Latency, ServerTimes, TokenTimes

STABLE_WINDOWS = 3
STABLE_WITHIN = 0.1
COMPUTE = ("compute_input", "compute_infer", "compute_output")


@dataclass(frozen=True)
class Mark:
    """The edge between two windows."""

    time: float
    cpu: float  # this process's
    samples: int
    server: Any  # Triton's statistics, or None if it does not report them


def last_edges(marks: Sequence[Mark]) -> Sequence[Mark]:
    """Returns the edges of the last windows, which decide a run's stability and give its figures."""
    return marks[-STABLE_WINDOWS - 1 :]


def is_stable(samples: Sequence[Sample], marks: Sequence[Mark], *, open_loop: bool) -> bool:
    """Whether the last windows agree in median latency and, unless arrivals are random, in request rate."""
    if len(marks) <= STABLE_WINDOWS:
        return False
    medians, rates = [], []
    for start, end in itertools.pairwise(last_edges(marks)):
        if (latency := latency_of(samples[start.samples : end.samples])) is None:
            return False
        medians.append(latency.p50)
        rates.append((end.samples - start.samples) / (end.time - start.time))
    series = [medians] if open_loop else [medians, rates]
    return all(abs(value / np.mean(values) - 1) <= STABLE_WITHIN for values in series for value in values)


def keeps_up(samples: Sequence[Sample], marks: Sequence[Mark], rate: float) -> bool:
    """Whether requests are answered as fast as they fall due, and spend longer on the server than unsent."""
    due = rate * (marks[-1].time - marks[0].time)
    fewest = 0.95 * due - 3 * math.sqrt(due)  # arrivals are random, and a stall may straddle the last edge
    last = samples[last_edges(marks)[0].samples : marks[-1].samples]
    is_punctual = sum(one.sent - one.due for one in last) <= sum(one.answered - one.sent for one in last)
    return is_punctual and marks[-1].samples - marks[0].samples >= fewest


def latency_of(samples: Sequence[Sample]) -> Latency | None:
    return _in_milliseconds([sample.answered - sample.due for sample in samples if sample.error is None])


def token_times(samples: Sequence[Sample], seconds: float) -> TokenTimes | None:
    first = _in_milliseconds([sample.first_token - sample.due for sample in samples if sample.first_token])
    between = _in_milliseconds([sample.between_tokens for sample in samples if sample.between_tokens])
    per_second = sum(sample.tokens for sample in samples) / seconds
    return TokenTimes(per_second=per_second, first_ms=first, between_ms=between) if first else None


def _in_milliseconds(seconds: Sequence[float]) -> Latency | None:
    if not seconds:
        return None
    times = 1000 * np.array(seconds)
    p50, p90, p95, p99 = map(float, np.percentile(times, [50, 90, 95, 99]))
    return Latency(mean=float(times.mean()), p50=p50, p90=p90, p95=p95, p99=p99)


def server_times(before: Any, after: Any) -> ServerTimes | None:
    if before is None or after is None:
        return None

    def grown(part: str, unit: str) -> int:
        old, new = (int(stats.get("inference_stats", {}).get(part, {}).get(unit, 0)) for stats in (before, after))
        return new - old

    old, new = (
        {
            int(batch["batch_size"]): int(batch["compute_infer"].get("count", 0))
            for batch in stats.get("batch_stats", [])
        }
        for stats in (before, after)
    )
    if not (requests := grown("success", "count")):
        return None
    return ServerTimes(
        queue_ms=grown("queue", "ns") / requests / 1e6,
        compute_ms=sum(grown(part, "ns") for part in COMPUTE) / requests / 1e6,
        batch_sizes={size: count - old.get(size, 0) for size, count in sorted(new.items()) if count > old.get(size, 0)},
    )
