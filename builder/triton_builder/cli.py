"""The `triton-builder` command: arguments in, one job, a report out."""

import json
from pathlib import Path
from typing import Annotated

import pydantic
import typer

import triton_builder
from triton_builder import terminal
from triton_builder.cache import upkeep
from triton_builder.cache.store import Cache, cache_folder
from triton_builder.contract import ExportFormat
from triton_builder.errors import InputError
from triton_builder.hardware import Target
from triton_builder.jobs.arguments import ImageRuntime
from triton_builder.jobs.build import BuildServer
from triton_builder.processes import adopt_orphans
from triton_builder.serving.launchers import ServerChoice
from triton_builder.serving.server import DEFAULT_TIMEOUT, LOOPBACK, Protocol
from triton_builder.spec.overrides import read_value
from triton_builder.spec.schema import Spec

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
cache_app = typer.Typer(no_args_is_help=True, help="Show or prune the build cache.")
app.add_typer(cache_app, name="cache")

SpecArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[SPEC] [KEY=VALUE]...", help="The spec (default: builder.yaml), and changes to it."),
]
TargetOption = Annotated[Target | None, typer.Option(help="What to build for. Default: the spec's, or auto.")]
Only = Annotated[list[str] | None, typer.Option(metavar="MODEL", help="This model alone; repeatable.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Export and check everything anew.")]
RepositoryArgument = Annotated[Path, typer.Argument(help="A model repository.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and nothing else.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the models' and Triton's output, and tracebacks.")]
Timeout = Annotated[float, typer.Option(min=0.001, help="Seconds for Triton to get ready, and for each request.")]
ServerOption = Annotated[ServerChoice, typer.Option(help="How to launch Triton.")]
ImageOption = Annotated[str | None, typer.Option(help="The Triton image. Default: NVIDIA's, of the spec's release.")]
Offline = Annotated[bool, typer.Option("--offline", help="Use downloaded checkpoints without asking the Hub or S3.")]
Refresh = Annotated[bool, typer.Option("--refresh", help="Download checkpoints again.")]
S3Options = Annotated[
    list[str] | None, typer.Option("--s3", metavar="KEY=VALUE", help="endpoint, profile, credentials...; repeatable.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(triton_builder.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From PyTorch checkpoints to a validated NVIDIA Triton model repository."""


@app.command()
def init(
    source: Annotated[
        str, typer.Argument(help="A Hub id or folder, an ONNX, TorchScript or .nemo file, or a factory.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The spec to write.")] = Path("builder.yaml"),
    format: Annotated[
        ExportFormat | None, typer.Option(help="Default: onnx, or torchscript for a PyTorch source.")
    ] = None,
    checkpoint: Annotated[str | None, typer.Option(help="The weights to load into it.")] = None,
    arg: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For the factory or NeMo; repeatable.")
    ] = None,
    s3: S3Options = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a commented spec for a model. Never overwrites one."""
    with terminal.running(as_json=as_json, verbose=verbose):
        args = {key: read_value(text) for key, text in _pairs(arg).items()}
        report = triton_builder.init(source, output, format=format, checkpoint=checkpoint, args=args, s3=_pairs(s3))
    terminal.show_draft(report, as_json=as_json)


@app.command()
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
    with terminal.running(as_json=as_json, verbose=verbose):
        inspection = triton_builder.inspect(checkpoint, s3=_pairs(s3), offline=offline, refresh=refresh)
    terminal.show_inspection(inspection, every_key=keys, as_json=as_json)


@app.command()
def build(
    arguments: SpecArguments = None,
    repository: Annotated[Path | None, typer.Option(help="Publish here, not where the spec says.")] = None,
    target: TargetOption = None,
    server: Annotated[BuildServer, typer.Option(help="Where to validate.")] = "auto",
    image: ImageOption = None,
    in_container: Annotated[
        bool, typer.Option("--in-container", help="Export and check in the builder image.")
    ] = False,
    builder_base: Annotated[str | None, typer.Option(help="Its base. Default: NVIDIA's PyTorch image.")] = None,
    only: Only = None,
    no_cache: NoCache = False,
    offline: Offline = False,
    refresh: Refresh = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export a spec's models, check them against PyTorch, validate them on Triton and publish them."""
    with terminal.running(as_json=as_json, verbose=verbose):
        report = triton_builder.build(
            *_spec_and_overrides(arguments),
            repository=repository,
            target=target,
            server=server,
            image=image,
            in_container=in_container,
            builder_base=builder_base,
            only=only or (),
            cache=not no_cache,
            offline=offline,
            refresh=refresh,
            timeout=timeout,
        )
    terminal.show_report(report, as_json=as_json)


def _spec_and_overrides(arguments: list[str] | None) -> tuple[str, list[str]]:
    overrides = list(arguments or [])
    names_spec = overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file())
    return overrides.pop(0) if names_spec else "builder.yaml", overrides


@app.command()
def export(
    arguments: SpecArguments = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write into.")] = Path("exported"),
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
    with terminal.running(as_json=as_json, verbose=verbose):
        report = triton_builder.export(
            *_spec_and_overrides(arguments),
            output=output,
            target=target,
            only=only or (),
            force=force,
            cache=not no_cache,
            offline=offline,
            refresh=refresh,
        )
    terminal.show_export(report, as_json=as_json)


@app.command()
def validate(
    repository: RepositoryArgument,
    server: ServerOption = "auto",
    image: ImageOption = None,
    url: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Use a Triton that is running.")] = None,
    protocol: Annotated[Protocol | None, typer.Option(help="What --url speaks. Default: try both.")] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Replay a repository's recorded cases on Triton."""
    with terminal.running(as_json=as_json, verbose=verbose):
        report = triton_builder.validate(
            repository, server=server, image=image, url=url, protocol=protocol, timeout=timeout
        )
    terminal.show_report(report, as_json=as_json)


@app.command()
def serve(
    repository: RepositoryArgument,
    server: ServerOption = "auto",
    image: ImageOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    http_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8001,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run Triton in the foreground, until Ctrl-C or SIGTERM."""
    with (
        terminal.running(as_json=as_json, verbose=verbose, until_stopped=True) as progress,
        triton_builder.serve(
            repository, server=server, image=image, host=host, http_port=http_port, grpc_port=grpc_port, timeout=timeout
        ) as running,
    ):
        progress.finish()
        terminal.show_server(running, as_json=as_json)
        running.wait()


@app.command()
def image(
    repository: RepositoryArgument,
    tag: Annotated[str, typer.Option(help="The image's name, such as registry.example.com/speech:1.")],
    push: Annotated[bool, typer.Option("--push", help="Push it once it has passed.")] = False,
    runtime: Annotated[ImageRuntime, typer.Option(help="auto: triton for a GPU's repository, else slim.")] = "auto",
    base: Annotated[str | None, typer.Option(help="A Triton image; for the slim runtime, a Python image.")] = None,
    target: Annotated[Target, typer.Option(help="What the repository must have been built for.")] = "auto",
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A further label; repeatable.")] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build a serving image with one layer per model, validate it, and optionally push it."""
    with terminal.running(as_json=as_json, verbose=verbose):
        labels = _pairs(label)
        report = triton_builder.image(
            repository, tag, push=push, runtime=runtime, base=base, target=target, labels=labels, timeout=timeout
        )
    terminal.show_report(report, as_json=as_json)


def _pairs(texts: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        key, equals, pairs[key] = text.partition("=")
        if not (key and equals):
            raise InputError(f"'{text}' is not KEY=VALUE")
    return pairs


@app.command()
def doctor(as_json: Json = False, verbose: Verbose = False) -> None:
    """Show what this machine can do, and how to get the rest."""
    with terminal.running(as_json=as_json, verbose=verbose):
        findings = triton_builder.doctor()
    terminal.show_findings(findings, as_json=as_json)


@app.command()
def replay(
    failure: Annotated[Path, typer.Argument(help="The folder that a failed build named.")],
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export a model again, and check it on the input that it failed. Publishes nothing."""
    with terminal.running(as_json=as_json, verbose=verbose):
        from triton_builder.jobs.replay import replay

        name, record = replay(failure)
    terminal.show_replay(name, record, as_json=as_json)


@cache_app.command()
def show(as_json: Json = False, verbose: Verbose = False) -> None:
    """Show where the cache is, and how large."""
    with terminal.running(as_json=as_json, verbose=verbose):
        cache = Cache(cache_folder())
        items = upkeep.items_in(cache)
    terminal.show_cache(cache.folder, items, "kept", as_json=as_json)


@cache_app.command()
def prune(
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="Unused for this long; 0 is all.")] = 30,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Then the least used, down to this: 20GB.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Remove what has not been used lately."""
    with terminal.running(as_json=as_json, verbose=verbose):
        try:
            max_bytes = pydantic.TypeAdapter(pydantic.ByteSize).validate_python(max_size) if max_size else None
        except pydantic.ValidationError:
            raise InputError(f"'{max_size}' is not a size", "Write it as 500MB or 20GiB.") from None
        cache = Cache(cache_folder())
        removed = upkeep.prune(cache, older_than_days=older_than, max_bytes=max_bytes)
    terminal.show_cache(cache.folder, removed, "removed", as_json=as_json)


@app.command()
def schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    print(json.dumps(Spec.model_json_schema(), indent=2))


def main() -> None:
    adopt_orphans()
    app(prog_name="triton-builder")
