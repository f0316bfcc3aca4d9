"""The `triton-builder` command line. Each command parses its arguments, runs one job and prints a report."""

from collections.abc import Callable
from typing import Annotated

import typer

import triton_builder
from triton_builder.cli import deploying, examining, making, measuring, serving, upkeep
from triton_builder.system.processes import adopt_orphans

COMMANDS: list[Callable[..., None]] = [
    *(making.init, making.inspect, making.fetch, making.build, making.export),
    *(serving.validate, serving.serve, serving.api, serving.infer, serving.image),
    *(examining.lint, examining.diff),
    *(deploying.deploy, deploying.rollback, deploying.deployments, deploying.prune, deploying.manifests),
    *(measuring.bench, measuring.tune, measuring.report),
    *(making.replay, upkeep.doctor, upkeep.schema),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(triton_builder.__version__)
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From PyTorch checkpoints to a validated NVIDIA Triton model repository."""


def main() -> None:
    app = typer.Typer(
        callback=_options,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in COMMANDS:
        app.command()(command)
    app.add_typer(upkeep.cache, name="cache")
    adopt_orphans()
    app(prog_name="triton-builder")
