"""The tables of `bench` and `tune`."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.table import Table

from triton_builder.cli.output import make_console, make_table, print_json
from triton_builder.performance.measurement.results import BenchReport, Result, notes_of, token_figures

if TYPE_CHECKING:
    from triton_builder.performance.tuning.results import TuneReport

EMBEDDED = "Measured on the embedded server, whose back ends are this project's and not NVIDIA's native ones."


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def show_bench(report: BenchReport, *, as_json: bool) -> None:
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    console = make_console()
    for model, shape in dict.fromkeys((result.model, result.shape) for result in report.results):
        table = make_table("load", "rows/s", "p50", "p90", "p95", "p99", "queue", "compute", "batch", "errors", "wrong")
        results = [result for result in report.results if (result.model, result.shape) == (model, shape)]
        for result in results:
            latencies = (getattr(result.latency_ms, key, None) for key in ("p50", "p90", "p95", "p99"))
            inside = (getattr(result.server, key, None) for key in ("queue_ms", "compute_ms", "mean_batch"))
            counts = str(result.errors), f"{result.wrong}/{result.checked}"
            table.add_row(result.load, *map(_figure, (result.throughput, *latencies, *inside)), *counts)
        console.print(f"{model} at {shape}", style="bold", soft_wrap=True)
        console.print(table)
        if any(result.tokens for result in results):
            console.print(_token_table(results))
    if report.memory_mb:
        sizes = ", ".join(f"{name} {size:.0f} MB" for name, size in report.memory_mb.items())
        console.print(f"Memory: {sizes}.", soft_wrap=True)
    notes = notes_of(report.results)
    for line in (*notes, "Times are in ms; queue, compute and the mean batch are by Triton's own statistics."):
        console.print(line, soft_wrap=True)
    if report.server == "embedded":
        console.print(EMBEDDED, soft_wrap=True)


def _token_table(results: Sequence[Result]) -> Table:
    table = make_table("load", "tokens/s", "first token p50", "p95", "between tokens p50", "p95")
    for result in results:
        table.add_row(result.load, *map(_figure, token_figures(result)))
    return table


def show_tuning(report: "TuneReport", *, as_json: bool) -> None:
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    console = make_console()
    for tuned in report.models:
        driver = next((one.result.model for one in tuned.candidates if one.result), tuned.model)
        heading = tuned.model if driver == tuned.model else f"{tuned.model}, through {driver}"
        table = make_table(heading, "rows/s", f"{report.percentile} ms", "error", "")
        for index, candidate in enumerate(tuned.candidates):
            result, won = candidate.result, index == tuned.winner
            speed = (_figure(result.throughput), _figure(result.latency(report.percentile))) if result else ("", "")
            error = "" if candidate.error is None else f"{candidate.error:.1e}"
            verdict = "winner" if won else candidate.reason or candidate.outcome.removeprefix("measured")
            table.add_row(candidate.label, *speed, error, verdict, style="green" if won else None)
        console.print(table)
        if not (tuned.finished or tuned.interrupted):
            console.print(f"{tuned.model}: the time limit ended the search early.", soft_wrap=True)
    if report.server == "embedded":
        console.print(EMBEDDED, soft_wrap=True)
    if report.overrides:
        console.print(f"Every candidate had your overrides: {shlex.join(report.overrides)}", soft_wrap=True)
    if report.spec:
        command = shlex.join(["triton-builder", "build", str(report.spec), *report.overrides])
        console.print(f"Review {report.spec}, then: {command}", soft_wrap=True)
    elif not report.failures:
        console.print("No candidate beat the first, so nothing was written.")
