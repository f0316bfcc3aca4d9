"""The commands lint and diff."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import triton_builder
from triton_builder.cli import progress
from triton_builder.cli.options import (
    ImageOption,
    Json,
    RepositoryArgument,
    S3Options,
    ServerOption,
    Timeout,
    Verbose,
    pairs,
)
from triton_builder.cli.output import make_console, make_table, print_json
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from triton_builder.linting.findings import LintReport
    from triton_builder.release.comparison.results import DiffReport

Side = Annotated[str, typer.Argument(help="A repository, a place that deploy writes, or a Triton as HOST:PORT.")]


def lint(
    repository: RepositoryArgument,
    triton: Annotated[
        str | None, typer.Option(metavar="RELEASE", help="The one that serves it, such as 25.10.")
    ] = None,
    run_python: Annotated[bool, typer.Option("--run-python", help="Also run the code of Python models.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Report all that is wrong with any Triton repository. It changes nothing."""
    with progress.running(as_json=as_json, verbose=verbose):
        report = triton_builder.lint(repository, triton=triton, run_python=run_python)
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        _show_lint(report, repository)
    raise typer.Exit(1 if report.findings else 0)


def _show_lint(report: "LintReport", repository: Path) -> None:
    console = make_console()
    for finding in report.findings:
        place = f"{repository / finding.file}{f':{finding.line}' if finding.line else ''}"
        console.print(Text.assemble((place, "bold"), f": {finding.problem} [{finding.code}]"), soft_wrap=True)
        console.print(f"  fix: {finding.fix}", soft_wrap=True)
    for model, parts in report.not_examined.items():
        for part in parts:
            console.print(f"{model}: not examined: {part}", style="dim", soft_wrap=True)
    count, models = len(report.findings), len(report.models)
    console.print(f"{count or 'No'} finding{'' if count == 1 else 's'} in {models} model{'' if models == 1 else 's'}.")


def diff(
    old: Side,
    new: Side,
    model: Annotated[list[str] | None, typer.Option(metavar="NAME", help="This model alone; repeatable.")] = None,
    data: Annotated[Path | None, typer.Option(help="Your own requests: texts, a table, files, or tensors.")] = None,
    column: Annotated[str | None, typer.Option(help="The column of --data that holds the texts.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The largest error. Default: the larger of the two sides'.")
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Write the results here, as JSON.")] = None,
    server: ServerOption = "auto",
    image: ImageOption = None,
    s3: S3Options = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Send the same requests to two repositories or servers, and say how the answers differ."""
    with progress.running(as_json=as_json, verbose=verbose):
        report = triton_builder.diff(
            old,
            new,
            models=model or (),
            data=data,
            column=column,
            tolerance=tolerance,
            save=save,
            server=server,
            image=image,
            s3=pairs(s3),
            timeout=timeout,
        )
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        _show_diff(report)
    progress.exit_on(report.failures)


def _show_diff(report: "DiffReport") -> None:
    console, table = make_console(), make_table("model", "status", "requests", "answers")
    for model in report.models:
        table.add_row(
            Text(model.name, "bold"), model.status, str(model.requests or ""), "\n".join(map(str, model.outputs))
        )
    console.print(table)
    for model in report.models:
        moved = (f"Moved most: {one.request}, '{one.output}': {one.change}" for one in model.moved_most)
        for line in (*(f"Its contract: {change}." for change in model.contract), *moved, *model.notes):
            console.print(f"{model.name}: {line}", soft_wrap=True)
