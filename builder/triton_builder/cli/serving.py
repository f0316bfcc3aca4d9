"""The commands validate, serve, api, infer and image."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import triton_builder
from triton_builder.cli import answers, output, progress
from triton_builder.cli.options import (
    BuiltFor,
    ImageOption,
    Json,
    RepositoryArgument,
    RepositoryOrUrl,
    ServerOption,
    Timeout,
    Verbose,
    pairs,
)
from triton_builder.core.arguments import ImageRuntime
from triton_builder.core.errors import InputError
from triton_builder.serving.api.with_triton import API_PORT
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT, LOOPBACK, Protocol, is_free

if TYPE_CHECKING:
    from triton_builder.serving.infer import Answer

HTTP_PORT, METRICS_PORT = 8000, 8002

Url = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Use a Triton that is running.")]
UrlProtocol = Annotated[Protocol | None, typer.Option(help="What --url speaks. Default: try both.")]


def validate(
    repository: RepositoryOrUrl = None,
    server: ServerOption = "auto",
    image: ImageOption = None,
    url: Url = None,
    protocol: UrlProtocol = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Replay a repository's recorded cases on Triton."""
    with progress.running(as_json=as_json, verbose=verbose):
        report = triton_builder.validate(
            repository, server=server, image=image, url=url, protocol=protocol, timeout=timeout
        )
    output.show_report(report, as_json=as_json, verbose=verbose)


def serve(
    repository: RepositoryArgument,
    server: ServerOption = "auto",
    image: ImageOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    http_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = HTTP_PORT,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8001,
    metrics_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"Default: {METRICS_PORT} beside the usual HTTP port, else a free one."),
    ] = None,
    api_host: Annotated[str | None, typer.Option(help="The API's own address. Default: --host.")] = None,
    api_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help=f"Default: {API_PORT}, or a free one if that is taken.")
    ] = None,
    api: Annotated[bool, typer.Option(help="Start the API too, if the repository has a task.")] = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run Triton, and the API for its tasks, until Ctrl-C or SIGTERM."""
    if metrics_port is None:
        # Triton binds it only once its models have loaded, so of two that start together, both would find it free.
        metrics_port = METRICS_PORT if http_port == HTTP_PORT and is_free(host, METRICS_PORT) else 0
    with (
        progress.running(as_json=as_json, verbose=verbose, until_stopped=True) as display,
        triton_builder.serve(
            repository,
            server=server,
            image=image,
            host=host,
            http_port=http_port,
            grpc_port=grpc_port,
            metrics_port=metrics_port,
            api_host=api_host,
            api_port=api_port,
            api=api,
            timeout=timeout,
        ) as running,
    ):
        display.finish()
        output.show_server(running, as_json=as_json)
        running.wait()


def api(
    url: Annotated[str, typer.Option(metavar="HOST:PORT", help="The gRPC port of a running Triton.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = API_PORT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Serve a Triton's tasks to OpenAI's, Cohere's and Hugging Face's clients."""
    from triton_builder.serving.api_process import run_api

    with progress.running(as_json=as_json, verbose=verbose, until_stopped=True):
        run_api(url, host, port, on_ready=lambda address: output.show_api(address, as_json=as_json))


def infer(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[REPOSITORY] MODEL [NAME=VALUE | NAME=@FILE]...",
            help="With --url, the repository may be left out. Values are texts, or numbers as JSON. "
            "Repeat a name for several rows. Default: a recorded case.",
        ),
    ],
    server: ServerOption = "auto",
    image: ImageOption = None,
    url: Url = None,
    protocol: UrlProtocol = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Send one request to a model, and print the answer as it comes."""
    printer = answers.AnswerPrinter()
    with progress.running(as_json=as_json, verbose=verbose) as display, contextlib.ExitStack() as stack:
        stack.callback(printer.finish)

        def show(piece: "Answer") -> None:
            display.finish()
            printer.show(piece)

        repository, model, inputs = _infer_arguments(arguments)
        answer = triton_builder.infer(
            repository,
            model,
            _values(inputs),
            server=server,
            image=image,
            url=url,
            protocol=protocol,
            timeout=timeout,
            on_response=None if as_json else show,
        )
    if as_json:
        print(answer.model_dump_json())


def _infer_arguments(arguments: list[str]) -> tuple[str | None, str, list[str]]:
    """A model's name has no `=`, and every input has one."""
    if len(arguments) > 1 and "=" not in arguments[1]:
        return arguments[0], arguments[1], arguments[2:]
    if Path(arguments[0]).is_dir():
        raise InputError(
            f"{arguments[0]} is a folder, and no model follows it", "Write REPOSITORY MODEL, or MODEL with --url."
        )
    return None, arguments[0], arguments[1:]


def _values(pairs: list[str]) -> dict[str, object]:
    """A name that is repeated gets a list."""
    values: dict[str, list[str | Path]] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise InputError(f"'{pair}' is not NAME=VALUE or NAME=@FILE")
        is_file = text.startswith("@") and not text.startswith("@@")
        values.setdefault(name, []).append(Path(text[1:]).expanduser() if is_file else text.removeprefix("@"))
    return {name: each if each[1:] else each[0] for name, each in values.items()}


def image(
    repository: RepositoryArgument,
    tag: Annotated[str, typer.Option(help="The image's name, such as registry.example.com/speech:1.")],
    push: Annotated[bool, typer.Option("--push", help="Push it once it has passed.")] = False,
    runtime: Annotated[ImageRuntime, typer.Option(help="auto: triton for a GPU's repository, else slim.")] = "auto",
    base: Annotated[str | None, typer.Option(help="A Triton image; for the slim runtime, a Python image.")] = None,
    target: BuiltFor = "auto",
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A further label; repeatable.")] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build a serving image with one layer per model, validate it, and optionally push it."""
    with progress.running(as_json=as_json, verbose=verbose):
        labels = pairs(label)
        report = triton_builder.image(
            repository, tag, push=push, runtime=runtime, base=base, target=target, labels=labels, timeout=timeout
        )
    output.show_report(report, as_json=as_json, verbose=verbose)
