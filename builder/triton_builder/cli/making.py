"""The commands init, inspect, fetch, build, export and replay."""

from pathlib import Path
from typing import Annotated

import typer

import triton_builder
from triton_builder.cli import answers, output, progress
from triton_builder.cli.options import (
    ImageOption,
    Json,
    NoCache,
    Offline,
    Only,
    Refresh,
    S3Options,
    SpecArguments,
    TargetOption,
    Timeout,
    Verbose,
    pairs,
    spec_and_overrides,
)
from triton_builder.core.contract import ExportFormatName
from triton_builder.pipeline.build import BuildServer
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT
from triton_builder.serving.reports import BuildPlan
from triton_builder.spec.overrides import read_value

ValidatingServer = Annotated[BuildServer, typer.Option(help="Where to validate.")]
InContainer = Annotated[bool, typer.Option("--in-container", help="Export and check in the builder image.")]
BuilderBase = Annotated[str | None, typer.Option(help="Its base. Default: NVIDIA's PyTorch image.")]


def init(
    source: Annotated[
        str,
        typer.Argument(
            help="A Hub id or folder, an ONNX, TorchScript or .nemo file, a factory, or a Triton repository."
        ),
    ],
    spec: Annotated[Path, typer.Option("--output", "-o", help="The spec to write.")] = Path("builder.yaml"),
    format: Annotated[
        ExportFormatName | None, typer.Option(help="Default: onnx, or torchscript for a PyTorch source.")
    ] = None,
    checkpoint: Annotated[str | None, typer.Option(help="The weights to load into it.")] = None,
    arg: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For the factory or NeMo; repeatable.")
    ] = None,
    s3: S3Options = None,
    add: Annotated[bool, typer.Option("--add", help="Add it to the spec that is there.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a commented spec for a model. Never overwrites one."""
    with progress.running(as_json=as_json, verbose=verbose):
        args = {key: read_value(text) for key, text in pairs(arg).items()}
        report = triton_builder.init(
            source, spec, format=format, checkpoint=checkpoint, args=args, s3=pairs(s3), add=add
        )
    output.show_draft(report, as_json=as_json)


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A file, a folder, or an hf:// or s3:// URL.")],
    keys: Annotated[bool, typer.Option("--keys", help="List every key.")] = False,
    s3: S3Options = None,
    offline: Offline = False,
    refresh: Refresh = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show a checkpoint's layout, prefixes and dtypes, and whether it has an EMA."""
    with progress.running(as_json=as_json, verbose=verbose):
        inspection = triton_builder.inspect(checkpoint, s3=pairs(s3), offline=offline, refresh=refresh)
    output.show_inspection(inspection, every_key=keys, as_json=as_json)


def fetch(
    arguments: SpecArguments = None,
    target: TargetOption = None,
    server: ValidatingServer = "auto",
    image: ImageOption = None,
    in_container: InContainer = False,
    builder_base: BuilderBase = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Download all that a build with these flags needs, for a machine with no network."""
    with progress.running(as_json=as_json, verbose=verbose):
        report = triton_builder.fetch(
            *spec_and_overrides(arguments),
            target=target,
            server=server,
            image=image,
            in_container=in_container,
            builder_base=builder_base,
        )
    output.show_fetched(report, as_json=as_json)


def build(
    arguments: SpecArguments = None,
    repository: Annotated[Path | None, typer.Option(help="Publish here, not where the spec says.")] = None,
    target: TargetOption = None,
    server: ValidatingServer = "auto",
    image: ImageOption = None,
    in_container: InContainer = False,
    builder_base: BuilderBase = None,
    only: Only = None,
    gpu: Annotated[
        list[str] | None, typer.Option(metavar="TYPE", help="Only this one of the spec's gpus; repeatable.")
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Export and check on this Ray cluster.")] = None,
    ray_wait: Annotated[float, typer.Option(min=0, help="Seconds for a missing type of node to start.")] = 0,
    jobs: Annotated[
        int, typer.Option("--jobs", "-j", min=1, help="Models to build side by side, memory allowing.")
    ] = 1,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", "-k", help="Report every failing model. Still publishes nothing.")
    ] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Replace models that another spec has built.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Say what would be rebuilt, and why.")] = False,
    no_cache: NoCache = False,
    offline: Offline = False,
    refresh: Refresh = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export a spec's models, check them against PyTorch, validate them on Triton and publish them."""
    with progress.running(as_json=as_json, verbose=verbose):
        report = triton_builder.build(
            *spec_and_overrides(arguments),
            repository=repository,
            target=target,
            server=server,
            image=image,
            in_container=in_container,
            builder_base=builder_base,
            only=only or (),
            gpus=gpu or (),
            ray=ray,
            ray_wait=ray_wait,
            cache=not no_cache,
            offline=offline,
            refresh=refresh,
            timeout=timeout,
            jobs=jobs,
            keep_going=keep_going,
            replace=replace,
            dry_run=dry_run,
        )
    if isinstance(report, BuildPlan):
        output.show_plan(report, as_json=as_json)
    else:
        output.show_report(report, as_json=as_json, verbose=verbose)
        for line in () if as_json else answers.ways_to_ask(report):
            print(line)


def export(
    arguments: SpecArguments = None,
    folder: Annotated[Path, typer.Option("--output", "-o", help="The folder to write into.")] = Path("exported"),
    target: TargetOption = None,
    only: Only = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that have other content.")] = False,
    no_cache: NoCache = False,
    offline: Offline = False,
    refresh: Refresh = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export and check a spec's models, and write them as loose files, with no repository."""
    with progress.running(as_json=as_json, verbose=verbose):
        report = triton_builder.export(
            *spec_and_overrides(arguments),
            output=folder,
            target=target,
            only=only or (),
            force=force,
            cache=not no_cache,
            offline=offline,
            refresh=refresh,
        )
    output.show_export(report, as_json=as_json)


def replay(
    failure: Annotated[Path, typer.Argument(help="The folder that a failed build named.")],
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export a model again, and check it on the input that it failed. Publishes nothing."""
    with progress.running(as_json=as_json, verbose=verbose):
        from triton_builder.pipeline.replay import replay

        name, record = replay(failure)
    output.show_replay(name, record, as_json=as_json)
