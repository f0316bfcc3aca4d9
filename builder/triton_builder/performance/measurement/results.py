"""Defines the results of `bench`, and the file that it saves."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Literal

from triton_builder.core.contract import Frozen, Sizes, describe

FORMAT_VERSION = 1
TOKEN_COLUMNS = ("tokens_per_second", "first_p50_ms", "first_p95_ms", "between_p50_ms", "between_p95_ms")
Percentile = Literal["p50", "p90", "p95", "p99"]


class Latency(Frozen):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float


class TokenTimes(Frozen):
    per_second: float
    first_ms: Latency  # from a request to its first text
    between_ms: Latency | None  # each request's mean; None if each came in one piece


class ServerTimes(Frozen):
    queue_ms: float  # the mean per request, as is compute_ms
    compute_ms: float
    batch_sizes: dict[int, int]  # how many batches of each size ran

    @property
    def mean_batch(self) -> float | None:
        runs = sum(self.batch_sizes.values())
        return sum(size * count for size, count in self.batch_sizes.items()) / runs if runs else None


class Result(Frozen):
    model: str
    fingerprint: str  # of the build that was measured, as in its manifest
    protocol: str
    shared_memory: bool
    sizes: list[Sizes]  # several if they were mixed
    concurrency: int | None  # of a closed loop
    request_rate: float | None  # of an open one
    throughput: float  # rows a second
    latency_ms: Latency | None  # None if no request was answered
    requests: int
    errors: int
    checked: int
    wrong: int
    reference: Literal["pytorch", "idle server"]
    stable: bool
    kept_up: bool  # with an open loop's rate
    server: ServerTimes | None
    notes: list[str]
    tokens: TokenTimes | None = None  # of a `generate` task

    @property
    def load(self) -> str:
        return f"concurrency {self.concurrency}" if self.concurrency else f"{self.request_rate:g} requests/s"

    @property
    def shape(self) -> str:
        return describe(self.sizes[0]) if len(self.sizes) == 1 else f"{len(self.sizes)} mixed sizes"

    @property
    def label(self) -> str:
        return f"{self.model} at {self.shape}, {self.load}"

    def latency(self, percentile: Percentile) -> float:
        return float(getattr(self.latency_ms, percentile)) if self.latency_ms else float("inf")

    def same_setting(self, other: "Result") -> bool:
        keys = ("model", "protocol", "shared_memory", "concurrency", "request_rate")
        mine, theirs = ({frozenset(sizes.items()) for sizes in result.sizes} for result in (self, other))
        return mine == theirs and all(getattr(self, key) == getattr(other, key) for key in keys)


def notes_of(results: Sequence[Result]) -> list[str]:
    """Returns the results' notes. One that applies to every load at a size is listed once."""
    lines = []
    for result in results:
        alike = [other for other in results if (other.model, other.shape) == (result.model, result.shape)]
        for note in result.notes:
            is_common = all(note in other.notes for other in alike)
            lines.append(f"{result.model} at {result.shape}: {note}" if is_common else f"{result.label}: {note}")
    return list(dict.fromkeys(lines))


class Interrupted(KeyboardInterrupt):
    """Raised on Ctrl-C during `bench` or `tune`. `report` holds the results so far, already saved if requested."""

    def __init__(self, report: "Saved") -> None:
        super().__init__()
        self.report = report


class Saved(Frozen):
    format_version: int = FORMAT_VERSION
    interrupted: bool = False  # by Ctrl-C, so it holds what was measured until then

    def as_json(self) -> bytes:
        return self.model_dump_json(indent=2).encode()


class BenchReport(Saved):
    server: str  # embedded, docker or remote
    server_version: str
    results: list[Result]
    failures: list[str]  # any makes the command exit with 1
    memory_mb: dict[str, float] = {}  # by model, after the last measurement


def failures_of(
    results: Sequence[Result], percentile: Percentile, budget: float | None, baseline: BenchReport | None, slack: float
) -> Iterator[str]:
    for result in results:
        latency = result.latency(percentile)
        if result.errors:
            yield f"{result.label}: {result.errors} of {result.requests} requests failed"
        if result.wrong:
            yield f"{result.label}: {result.wrong} of {result.checked} answers that were checked are wrong"
        if not result.kept_up and (budget is not None or baseline):
            yield f"{result.label}: the server does not keep up, so its latency grows without limit"
        if budget is not None and latency > budget:
            yield f"{result.label}: {percentile} is {latency:.4g} ms, over the budget of {budget:g} ms"
        if baseline is None:
            continue
        if (old := next(filter(result.same_setting, baseline.results), None)) is None:
            way = f"{result.protocol} with shared memory" if result.shared_memory else result.protocol
            yield f"{result.label}: the baseline has no such measurement over {way}, so nothing was compared"
        elif worse := " and ".join(_regressions(old, result, percentile, slack)):
            yield f"{result.label}: {worse}, by more than the {slack * 100:g}% allowed"


def _regressions(old: Result, new: Result, percentile: Percentile, slack: float) -> Iterator[str]:
    if new.latency(percentile) > old.latency(percentile) * (1 + slack):
        yield f"{percentile} rose from {old.latency(percentile):.4g} to {new.latency(percentile):.4g} ms"
    if new.concurrency and new.throughput < old.throughput * (1 - slack):
        yield f"throughput fell from {old.throughput:.4g} to {new.throughput:.4g} rows/s"


def token_figures(result: Result) -> list[float | None]:
    """Returns the values of TOKEN_COLUMNS."""
    if (tokens := result.tokens) is None:
        return [None] * len(TOKEN_COLUMNS)
    between = [getattr(tokens.between_ms, key, None) for key in ("p50", "p95")]
    return [tokens.per_second, tokens.first_ms.p50, tokens.first_ms.p95, *between]


def as_csv(results: Sequence[Result]) -> str:
    plain = ["model", "protocol", "shared_memory", "concurrency", "request_rate", "throughput"]
    counts, times = ["requests", "errors", "checked", "wrong", "stable"], ["queue_ms", "compute_ms", "mean_batch"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*plain, "sizes", *(f"{key}_ms" for key in Latency.model_fields), *times, *counts, *TOKEN_COLUMNS])
    for result in results:
        writer.writerow(
            [
                *(getattr(result, key) for key in plain),
                "; ".join(map(describe, result.sizes)),
                *(getattr(result.latency_ms, key, None) for key in Latency.model_fields),
                *(getattr(result.server, key, None) for key in times),
                *(getattr(result, key) for key in counts),
                *token_figures(result),
            ]
        )
    return text.getvalue()
