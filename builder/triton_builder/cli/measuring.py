"""The commands bench, tune and report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import triton_builder
from triton_builder.cli import figures, output, progress
from triton_builder.cli.options import (
    ImageOption,
    Json,
    RepositoryArgument,
    RepositoryOrUrl,
    ServerOption,
    SpecArguments,
    TargetOption,
    Timeout,
    Verbose,
    pairs,
    spec_and_overrides,
)
from triton_builder.core.errors import InputError
from triton_builder.performance.measurement.results import Interrupted, Percentile
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT, Protocol

Number = TypeVar("Number", int, float)

Models = Annotated[list[str] | None, typer.Option("--model", help="This model alone; repeatable.")]
Budget = Annotated[float | None, typer.Option(min=0, metavar="MS", help="The most that the latency may be.")]
PercentileOption = Annotated[Percentile, typer.Option(help="Which latency counts.")]
Window = Annotated[float, typer.Option(metavar="SECONDS", help="A run is stable when three such windows agree.")]
Data = Annotated[Path | None, typer.Option(help="Requests for a task: lines of text, a table, or a folder of files.")]
Column = Annotated[str | None, typer.Option(help="The column of --data that holds the texts.")]
Save = Annotated[Path | None, typer.Option(help="Write the results here, as JSON.")]


def _numbers(flag: str, texts: list[str] | None, kind: Callable[[str], Number]) -> list[Number]:
    try:
        return [kind(word) for word in _words(texts)]
    except ValueError:
        raise InputError(f"{flag} takes numbers, such as 1,2,4, not '{','.join(texts or ())}'") from None


def _words(texts: list[str] | None) -> list[Any]:
    """Returns the items of a list option, given with commas or by repeating the flag."""
    return [word.strip() for text in texts or () for word in text.split(",")]


def _dims(texts: list[str] | None) -> dict[str, list[int]]:
    dims: dict[str, list[int]] = {}
    for text in texts or ():
        ((name, sizes),) = pairs([text]).items()
        dims.setdefault(name, []).extend(_numbers("--dim", [sizes], int))
    return dims


@contextmanager
def _showing_partial(display: progress.StepDisplay, show: Callable[..., None], as_json: bool) -> Iterator[None]:
    """After Ctrl-C, prints what was measured."""
    try:
        yield
    except Interrupted as interruption:
        display.finish()
        show(interruption.report, as_json=as_json)
        progress.exit_on(["interrupted; these are the results so far"], progress.INTERRUPTED)


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise InputError("a header is NAME: VALUE")  # the text is not echoed: it may be a secret
    return name.strip(), value.strip()


def bench(
    repository: RepositoryOrUrl = None,
    model: Models = None,
    concurrency: Annotated[
        list[str] | None, typer.Option(metavar="1,2,4", help="Requests in flight. Default: 1.")
    ] = None,
    request_rate: Annotated[
        list[str] | None, typer.Option(metavar="50,100", help="Requests a second, in an open loop.")
    ] = None,
    batch: Annotated[
        list[str] | None, typer.Option(metavar="1,8", help="Rows in a request. Default: the fewest.")
    ] = None,
    dim: Annotated[list[str] | None, typer.Option(metavar="NAME=16,64", help="Default: its opt; repeatable.")] = None,
    mixed: Annotated[bool, typer.Option("--mixed", help="Send all the sizes in one run.")] = False,
    data: Data = None,
    column: Column = None,
    shared_memory: Annotated[bool, typer.Option("--shared-memory", help="Pass tensors through /dev/shm.")] = False,
    window: Window = 1.0,
    max_seconds: Annotated[float, typer.Option(help="For each measurement, if it is not stable before.")] = 30.0,
    latency_budget: Budget = None,
    percentile: PercentileOption = "p95",
    baseline: Annotated[Path | None, typer.Option(help="Saved results that these must not fall behind.")] = None,
    max_regression: Annotated[
        float | None, typer.Option(min=0, metavar="PERCENT", help="By how much they may. Default: 10.")
    ] = None,
    save: Save = None,
    csv: Annotated[Path | None, typer.Option(help="Write the results here, as CSV.")] = None,
    server: ServerOption = "auto",
    image: ImageOption = None,
    url: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Use a Triton that is running.")] = None,
    protocol: Annotated[Protocol | None, typer.Option(help="Default: grpc, or what --url speaks.")] = None,
    header: Annotated[
        list[str] | None, typer.Option("--header", "-H", metavar="NAME: VALUE", help="Repeatable.")
    ] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Speak TLS to --url.")] = False,
    ca_cert: Annotated[Path | None, typer.Option(help="The authority to trust, as PEM. Implies --tls.")] = None,
    client_cert: Annotated[Path | None, typer.Option(help="A certificate and its key, as PEM. Implies --tls.")] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure latency and throughput from the client's side. Inputs come from the repository."""
    with (
        progress.running(as_json=as_json, verbose=verbose) as display,
        _showing_partial(display, figures.show_bench, as_json),
    ):
        measured = triton_builder.bench(
            repository,
            models=model or (),
            concurrency=_numbers("--concurrency", concurrency, int),
            request_rate=_numbers("--request-rate", request_rate, float),
            batch=_numbers("--batch", batch, int),
            dims=_dims(dim),
            mixed=mixed,
            data=data,
            column=column,
            shared_memory=shared_memory,
            window=window,
            max_seconds=max_seconds,
            latency_budget=latency_budget,
            percentile=percentile,
            baseline=baseline,
            max_regression=max_regression,
            save=save,
            csv=csv,
            server=server,
            image=image,
            url=url,
            protocol=protocol,
            headers=dict(map(_header, header or ())),
            tls=tls,
            ca_cert=ca_cert,
            client_cert=client_cert,
            timeout=timeout,
        )
    figures.show_bench(measured, as_json=as_json)
    progress.exit_on(measured.failures)


def tune(
    arguments: SpecArguments = None,
    model: Models = None,
    concurrency: Annotated[int, typer.Option(max=1024, help="Requests in flight.")] = 8,
    batch: Annotated[int | None, typer.Option(min=1, help="Rows in a request. Default: the fewest.")] = None,
    dim: Annotated[list[str] | None, typer.Option(metavar="NAME=SIZE", help="Default: its opt; repeatable.")] = None,
    data: Data = None,
    column: Column = None,
    latency_budget: Budget = None,
    percentile: PercentileOption = "p95",
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="No candidate starts after this.")] = 600,
    window: Window = 1.0,
    formats: Annotated[list[str] | None, typer.Option(metavar="onnx,tensorrt", help="Try only these.")] = None,
    precisions: Annotated[list[str] | None, typer.Option(metavar="fp32,fp16", help="Try only these.")] = None,
    spec: Annotated[Path | None, typer.Option("--output", "-o", help="Default: SPEC.tuned.yaml.")] = None,
    save: Save = None,
    target: TargetOption = None,
    server: ServerOption = "auto",
    image: ImageOption = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Find the fastest settings that stay right, and write them as a spec that extends yours."""
    with (
        progress.running(as_json=as_json, verbose=verbose) as display,
        _showing_partial(display, figures.show_tuning, as_json),
    ):
        sizes = {name: _numbers("--dim", [size], int) for name, size in pairs(dim).items()}
        if any(len(listed) > 1 for listed in sizes.values()):
            raise InputError("tune takes one size for each dim")
        tuned = triton_builder.tune(
            *spec_and_overrides(arguments),
            models=model or (),
            concurrency=concurrency,
            batch=batch,
            dims={name: listed[0] for name, listed in sizes.items()},
            data=data,
            column=column,
            latency_budget=latency_budget,
            percentile=percentile,
            time_limit=time_limit,
            window=window,
            formats=_words(formats),
            precisions=_words(precisions),
            output=spec,
            save=save,
            target=target,
            server=server,
            image=image,
            timeout=timeout,
        )
    figures.show_tuning(tuned, as_json=as_json)
    progress.exit_on(tuned.failures)


def report(
    repository: RepositoryArgument,
    page: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    benches: Annotated[list[Path] | None, typer.Option("--bench", help="What bench saved; repeatable.")] = None,
    tunes: Annotated[list[Path] | None, typer.Option("--tune", help="What tune saved; repeatable.")] = None,
    diffs: Annotated[list[Path] | None, typer.Option("--diff", help="What diff saved; repeatable.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write one HTML page on what was built, how far it was proven, and how fast it is."""
    with progress.running(as_json=as_json, verbose=verbose):
        written = triton_builder.report(repository, page, bench=benches or (), tune=tunes or (), diff=diffs or ())
    if as_json:
        output.print_json({"report": str(written)})
    else:
        print(f"Wrote {written}.")
