"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from triton_builder.core.errors import InputError
from triton_builder.core.gpu import Target
from triton_builder.serving.launchers.choice import ServerChoice

SpecArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[SPEC] [KEY=VALUE]...", help="The spec (default: builder.yaml), and changes to it."),
]
TargetOption = Annotated[Target | None, typer.Option(help="What to build for. Default: the spec's, or auto.")]
BuiltFor = Annotated[Target, typer.Option(help="What the repository must have been built for.")]
Only = Annotated[list[str] | None, typer.Option(metavar="MODEL", help="This model alone; repeatable.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Export and check everything anew.")]
RepositoryArgument = Annotated[Path, typer.Argument(help="A model repository.")]
RepositoryOrUrl = Annotated[Path | None, typer.Argument(help="A model repository. Leave it out to use --url alone.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and nothing else.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the models' and Triton's output, and tracebacks.")]
Timeout = Annotated[float, typer.Option(min=0.001, help="Seconds for Triton to get ready, and for each request.")]
ServerOption = Annotated[ServerChoice, typer.Option(help="How to launch Triton.")]
ImageOption = Annotated[str | None, typer.Option(help="The Triton image. Default: NVIDIA's, of the spec's release.")]
Offline = Annotated[bool, typer.Option("--offline", help="Download nothing: use what is here, or fail.")]
Refresh = Annotated[bool, typer.Option("--refresh", help="Download checkpoints again.")]
S3Options = Annotated[
    list[str] | None, typer.Option("--s3", metavar="KEY=VALUE", help="endpoint, profile, credentials...; repeatable.")
]


def spec_and_overrides(arguments: list[str] | None) -> tuple[str, list[str]]:
    overrides = list(arguments or [])
    names_spec = overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file())
    return overrides.pop(0) if names_spec else "builder.yaml", overrides


def pairs(texts: list[str] | None) -> dict[str, str]:
    given: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if key in given:
            raise InputError(f"'{key}' is given twice")
        given[key] = value
        if not (key and equals):
            raise InputError(f"'{text}' is not KEY=VALUE")
    return given
