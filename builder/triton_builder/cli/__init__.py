"""The `triton-builder` command: arguments in, one job, a report out."""

from typing import Annotated

import typer

import triton_builder
from triton_builder.cli import making, measuring, serving, upkeep
from triton_builder.processes import adopt_orphans

COMMANDS = (
    *(making.init, making.inspect, making.build, making.export),
    *(serving.validate, serving.serve, serving.image),
    *(measuring.bench, measuring.tune, measuring.report),
    *(making.replay, upkeep.doctor, upkeep.schema),
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(triton_builder.__version__)
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From PyTorch checkpoints to a validated NVIDIA Triton model repository."""


def run() -> None:
    app = typer.Typer(callback=_options, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    for command in COMMANDS:
        app.command()(command)
    cache = typer.Typer(no_args_is_help=True, help="Show or prune the build cache.")
    cache.command()(upkeep.show)
    cache.command()(upkeep.prune)
    app.add_typer(cache, name="cache")
    adopt_orphans()
    app(prog_name="triton-builder")
