"""The commands doctor, cache and schema."""

import json
from pathlib import Path
from typing import Annotated

import pydantic
import typer

import triton_builder
from triton_builder.cli import output, progress
from triton_builder.cli.options import (
    Json,
    Verbose,
)
from triton_builder.core.errors import InputError
from triton_builder.spec.schema import Spec
from triton_builder.system.cache import upkeep
from triton_builder.system.cache.store import Cache, cache_folder

cache = typer.Typer(no_args_is_help=True, help="Show or prune the build cache.")


def doctor(
    spec: Annotated[Path | None, typer.Argument(help="Also look for the packages that this spec needs.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show what this machine can do, and how to get the rest."""
    with progress.running(as_json=as_json, verbose=verbose):
        findings = triton_builder.doctor(spec)
    output.show_findings(findings, as_json=as_json)


@cache.command()
def show(as_json: Json = False, verbose: Verbose = False) -> None:
    """Show where the cache is, and how large."""
    with progress.running(as_json=as_json, verbose=verbose):
        store = Cache(cache_folder())
        items = upkeep.items_in(store)
    output.show_cache(store.folder, items, "kept", as_json=as_json)


@cache.command()
def prune(
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="Unused for this long; 0 is all.")] = 30,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Then the least used, down to this: 20GB.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Remove what has not been used lately."""
    with progress.running(as_json=as_json, verbose=verbose):
        try:
            max_bytes = pydantic.TypeAdapter(pydantic.ByteSize).validate_python(max_size) if max_size else None
        except pydantic.ValidationError:
            raise InputError(f"'{max_size}' is not a size", "Write it as 500MB or 20GiB.") from None
        store = Cache(cache_folder())
        removed = upkeep.prune(store, older_than_days=older_than, max_bytes=max_bytes)
    output.show_cache(store.folder, removed, "removed", as_json=as_json)


def schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    print(json.dumps(Spec.model_json_schema(), indent=2))
