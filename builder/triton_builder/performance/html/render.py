"""Renders the HTML report from its template, which escapes every name and note."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from triton_builder import __version__
from triton_builder.core.cases import SPECIAL
from triton_builder.core.contract import describe
from triton_builder.core.manifest import Manifest
from triton_builder.performance.html import charts
from triton_builder.performance.html.charts import Chart, Point
from triton_builder.performance.measurement.results import BenchReport, Result, notes_of
from triton_builder.performance.tuning.results import TuneReport
from triton_builder.release.comparison.results import DiffReport


def render(
    title: str,
    manifests: Mapping[str, Manifest],
    benches: Sequence[BenchReport],
    tunes: Sequence[TuneReport],
    diffs: Sequence[DiffReport],
) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    sections = []
    for name, manifest in manifests.items():
        results = [result for bench in benches for result in bench.results if result.model == name]
        tuned = [(tune, one) for tune in tunes for one in tune.models if one.model == name]
        drawn = [*_error_charts(manifest), *_latency_charts(results, manifest.fingerprint)]
        sections.append(
            {
                "model": manifest,
                "tried": _kinds_tried(manifest),
                "charts": drawn,
                "results": results,
                "notes": notes_of(results),
                "tuned": tuned,
            }
        )
    servers = {document.server for document in benches} | {document.server for document in tunes}
    servers |= {manifest.served.server for manifest in manifests.values() if manifest.served}
    return environment.get_template("report.html").render(
        title=title,
        failures=[failure for bench in benches for failure in bench.failures],
        sections=sections,
        diffs=diffs,
        embedded="embedded" in servers,
        version=__version__,
        size=charts,
    )


def _kinds_tried(manifest: Manifest) -> list[str]:
    return list(
        dict.fromkeys(check.why.removeprefix(SPECIAL) for check in manifest.checks if check.why.startswith(SPECIAL))
    )


def _error_charts(manifest: Manifest) -> list[Chart]:
    """Returns an error chart for each dim that varies, or else one chart over the checks in order."""
    varying = [name for name, dim in manifest.contract.dims.items() if dim.min < dim.max]
    drawn = []
    for dim in (varying or [""]) if manifest.checks else ():
        series: dict[str, list[Point]] = collections.defaultdict(list)
        for number, check in enumerate(manifest.checks, 1):
            for output, error in check.errors.items():
                tip = f"{describe(check.sizes)} ({check.why}): {error:.1e}"
                series[output].append((check.sizes[dim] if dim else number, error, tip))
        limit = (manifest.leeway, "leeway on a server") if manifest.leeway else (manifest.tolerance, "tolerance")
        drawn.append(charts.chart(series, dim or "check", "error against PyTorch", limit=limit, logarithmic=True))
    return drawn


def _latency_charts(results: Sequence[Result], fingerprint: str) -> list[Chart]:
    series: dict[str, list[Point]] = collections.defaultdict(list)
    for result in [result for result in results if result.latency_ms]:
        other = ["another build"] if result.fingerprint != fingerprint else []
        loop = [] if result.concurrency else ["open loop"]
        kind = ", ".join([result.shape, result.protocol, *loop, *other])
        latency = result.latency("p95")
        series[kind].append(
            (result.throughput, latency, f"{result.load}: {result.throughput:.4g} rows/s, {latency:.4g} ms")
        )
    return [charts.chart(series, "rows a second", "p95 latency, ms", joined=True)] if series else []
