"""The `triton-builder` command: arguments in, one job, a report out."""

import importlib
import sys
from typing import Annotated

import typer

import triton_builder
from triton_builder.system.processes import adopt_orphans

# Each is a function in this module of the package.
COMMANDS = {
    **dict.fromkeys(["init", "inspect", "build", "export"], "making"),
    **dict.fromkeys(["validate", "serve", "image"], "serving"),
    **dict.fromkeys(["deploy", "rollback", "deployments", "prune", "manifests"], "deploying"),
    **dict.fromkeys(["bench", "tune", "report"], "measuring"),
    **{"replay": "making", "doctor": "upkeep", "schema": "upkeep", "cache": "upkeep"},
}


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
    # Importing and describing the others would be a fifth of a build with nothing to do.
    for name in [name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS:
        command = getattr(importlib.import_module(f"{__name__}.{COMMANDS[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)
    adopt_orphans()
    app(prog_name="triton-builder")
