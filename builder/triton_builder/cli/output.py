"""Prints the commands' results on stdout."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from triton_builder.core.evidence import Evidence
from triton_builder.release.reports import DeployReport, ImageReport
from triton_builder.serving.api.settings import KEY_VARIABLE, key_from_environment
from triton_builder.serving.launchers.base import Server
from triton_builder.serving.reports import BuildPlan, BuildReport, ModelReport, Report
from triton_builder.system.cache.upkeep import PARTS, Item

if TYPE_CHECKING:
    from triton_builder.pipeline.doctor import Finding
    from triton_builder.pipeline.export import ExportReport
    from triton_builder.pipeline.fetch import FetchReport
    from triton_builder.pipeline.init import InitReport
    from triton_builder.release.deployments import DeploymentList
    from triton_builder.release.prune import PruneReport
    from triton_builder.sources.inspect import Inspection


def make_console(*, stderr: bool = False) -> Console:
    # No markup: names and messages are the user's text, brackets and all.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    return console


def print_json(document: object) -> None:
    print(json.dumps(document), flush=True)


def make_table(*headers: str) -> Table:
    return Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)


def show_report(report: Report, *, as_json: bool, verbose: bool) -> None:
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    console, table = make_console(), make_table("model", "format", "batch", "status", "level", "error / limit")
    for model in report.models:
        table.add_row(
            Text(model.name, "bold"),
            f"{model.format} {model.precision or ''}",
            str(model.max_batch_size or "off"),
            model.status,
            _level(model),
            _error_and_limit(model),
        )
    console.print(table)
    for line in (*_remarks(report.models, verbose=verbose), *report.notes, *(report.details if verbose else ())):
        console.print(line, soft_wrap=True)
    target = f" (target {report.target})" if isinstance(report, BuildReport) else ""
    results = [model.served for model in report.models if model.served]
    servers = {f"Triton {served.server_version} ({served.image or served.server})" for served in results}
    validated = f", validated on {' and '.join(sorted(servers))}" if servers else ""
    if report.repository:
        console.print(f"Repository: {report.repository}{target}{validated}", soft_wrap=True)
    if isinstance(report, ImageReport):
        outcome = f"pushed with digest {report.digest}" if report.digest else f"not pushed; its id is {report.image_id}"
        console.print(f"Image: {report.tag}, {outcome}", soft_wrap=True)


def show_plan(plan: BuildPlan, *, as_json: bool) -> None:
    if as_json:
        print_json(plan.model_dump(mode="json"))
        return
    console, table = make_console(), make_table("model", "would be", "steps", "why")
    for model in plan.models:
        table.add_row(Text(model.name, "bold"), model.status, ", ".join(model.steps), model.reason or "")
    console.print(table)
    for line in (*plan.notes, f"A dry run for {plan.repository} (target {plan.target}): nothing was changed."):
        console.print(line, soft_wrap=True)


def _error_and_limit(model: ModelReport) -> str:
    lines = [
        f"{one.label} {one.figure} / {'at least ' if one.is_floor else ''}{one.limit:.12g}" for one in model.measures
    ]
    if not lines and model.error is not None:
        lines.append(f"{model.error:.1e} / {model.leeway or model.tolerance:.3g}")
    if model.accepted:
        lines.append(f"special values {model.accepted.error:.2g} / {model.accepted.bound:g}")
    return "\n".join(lines)


def _level(model: ModelReport) -> Text:
    if model.has_stand_in:
        return Text(f"{model.level} as ONNX; plan not run", "yellow")
    return Text(model.level, "green" if model.served else "yellow")


def _remarks(models: Sequence[ModelReport], *, verbose: bool) -> Iterator[str]:
    """Yields each note once, prefixed with the models that it applies to. `verbose` adds the details."""
    remarks: dict[str, list[str]] = {}
    for model in models:
        said = [*_validation(model), *model.notes, *model.details] if verbose else model.notes
        for remark in said:
            remarks.setdefault(remark, []).append(model.name)
    return (f"{', '.join(names)}: {remark}" for remark, names in remarks.items())


def _validation(model: ModelReport) -> Iterator[str]:
    if served := model.served:
        merged = ", also in batches that it merged" if served.largest_merged_batch else ""
        yield f"Validated over {' and '.join(served.protocols)}{merged}."


def show_export(report: "ExportReport", *, as_json: bool) -> None:
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    console, table = make_console(), make_table("model", "format", "error / limit", "files")
    for model in report.models:
        kind, error = f"{model.format} {model.precision}", f"{model.error:.1e} / {model.tolerance:g}"
        table.add_row(Text(model.name, "bold"), kind, error, "\n".join(map(str, model.files)))
    console.print(table)
    notes = [f"{model.name}: {note}" for model in report.models for note in model.notes]
    for line in (*notes, *report.notes, f"Checked against PyTorch (target {report.target}), and not run on Triton."):
        console.print(line, soft_wrap=True)


def show_deployment(report: DeployReport, *, as_json: bool) -> None:
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    console, table = make_console(), make_table("model", "status", "version", "before", "answers")
    for model in report.models:
        table.add_row(
            Text(model.name, "bold"),
            model.status,
            str(model.version),
            str(model.previous_version or ""),
            "\n".join(map(str, model.answers)),
        )
    console.print(table)
    closing = (
        f"Deployment {report.deployment} is in {report.destination}. A polling Triton takes it up at its next poll."
    )
    if report.deployment is None:
        closing = f"A dry run for {report.destination}: nothing was changed."
    for line in (*report.notes, closing):
        console.print(line, soft_wrap=True)


def show_deployments(listing: "DeploymentList", *, as_json: bool) -> None:
    if as_json:
        print_json(listing.model_dump(mode="json"))
        return
    console, table = make_console(), make_table("deployment", "time", "versions", "")
    for one in listing.deployments:
        state = "served" if one.served else "can be restored" if one.restorable else "pruned"
        versions = ", ".join(f"{name} {version}" for name, version in one.versions.items())
        origin = f" (rollback to {one.restores})" if one.restores else ""
        table.add_row(f"{one.number}{origin}", f"{one.time:%Y-%m-%d %H:%M %Z}", versions, state)
    console.print(table)
    for note in listing.notes:
        console.print(note, soft_wrap=True)


def show_pruning(report: "PruneReport", *, as_json: bool) -> None:
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    table = make_table("model", "versions kept", "would be deleted" if report.dry_run else "deleted")
    for model in report.models:
        table.add_row(Text(model.name, "bold"), ", ".join(map(str, model.kept)), ", ".join(map(str, model.removed)))
    make_console().print(table)


def show_draft(report: "InitReport", *, as_json: bool) -> None:
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    arguments = [] if report.spec == Path("builder.yaml") else [str(report.spec)]
    command = shlex.join(["triton-builder", "build", *arguments])
    for line in (f"Wrote {report.spec}, with {', '.join(report.models)}.", *report.notes, f"Next: {command}"):
        make_console().print(line, soft_wrap=True)


def show_fetched(report: "FetchReport", *, as_json: bool) -> None:
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    lines = ["triton-builder build --offline now works here. Another machine needs:"]
    lines += [f"  a copy of {folder}, named by {variable}" for variable, folder in report.folders.items()]
    if report.images:
        lines.append(f"  these images: {shlex.join(['docker', 'save', '--output=images.tar', *report.images])}")
    lines.append(f"  these packages: {' '.join(['triton-builder', *report.packages])}")
    make_console().print("\n".join(lines), soft_wrap=True)


def show_inspection(found: "Inspection", *, every_key: bool, as_json: bool) -> None:
    if as_json:
        print_json(found.model_dump(mode="json"))
        return
    console, files = make_console(), f" in {found.files} files" if found.files > 1 else ""
    console.print(f"{found.checkpoint}: {found.layout}; {filesize.decimal(found.bytes)}{files}", soft_wrap=True)
    if every_key:
        table = make_table("key", "shape", "dtype")
        for key in found.keys:
            table.add_row(key.name, str(key.shape), key.dtype)
    else:
        table = make_table("prefix", "tensors", "elements", "dtypes", "")
        for group in found.groups:
            counts = f"{group.tensors:,}", f"{group.elements:,}"
            table.add_row(group.prefix or "(none)", *counts, ", ".join(group.dtypes), "EMA" if group.ema else "")
    console.print(table)
    where = ", ".join(repr(prefix) for prefix in found.ema)
    console.print(f"EMA: yes, under {where}" if found.ema else "EMA: no", soft_wrap=True)
    if found.not_run:
        console.print(f"Objects in it that were not loaded: {', '.join(found.not_run)}", soft_wrap=True)


def show_server(server: Server, *, as_json: bool) -> None:
    if as_json:
        urls = {name: getattr(server, name) for name in ("http_url", "grpc_url", "metrics_url", "api_url")}
        print_json({"server": server.kind, **urls})
        return
    ports = f"HTTP on {server.http_url}, gRPC on {server.grpc_url}, metrics on {server.metrics_url}"
    print(f"Triton is ready: {ports}. Ctrl-C stops it.", flush=True)
    if server.api_url:
        show_api(server.api_url, as_json=False)


def show_api(url: str, *, as_json: bool) -> None:
    if as_json:
        print_json({"api_url": url})
    else:
        access = f"It needs the key in {KEY_VARIABLE}" if key_from_environment() else "It is open, with no key"
        print(f"The API is ready: base URL http://{url}/v1, described at http://{url}/docs. {access}.", flush=True)


def show_replay(name: str, record: Evidence, *, as_json: bool) -> None:
    error = max(record.checks[0].errors.values())
    if as_json:
        print_json({"name": name, "route": record.route, "error": error, "tolerance": record.tolerance})
    else:
        print(f"{name} now passes every check, and that input with an error of {error:.1e}. Build it to publish it.")


def show_cache(folder: Path, items: Sequence[Item], fate: str, *, as_json: bool) -> None:
    groups = {part: [item.bytes for item in items if item.part == part] for part in PARTS}
    if as_json:
        parts = {part: {"items": len(sizes), "bytes": sum(sizes)} for part, sizes in groups.items()}
        print_json({"folder": str(folder), fate: parts})
        return
    console, table = make_console(), make_table("", f"items {fate}", "size")
    for part, sizes in groups.items():
        table.add_row(part, str(len(sizes)), filesize.decimal(sum(sizes)))
    console.print(table)
    console.print(f"Cache: {folder}", soft_wrap=True)


def show_findings(findings: "Sequence[Finding]", *, as_json: bool) -> None:
    if as_json:
        print_json({"findings": [finding.model_dump() for finding in findings]})
        return
    table = make_table("", "", "found", "to get it")
    for finding in findings:
        table.add_row(
            finding.name, Text("yes", "green") if finding.ok else Text("no", "yellow"), finding.detail, finding.fix
        )
    make_console().print(table)
