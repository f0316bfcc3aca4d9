"""The commands that take a repository into production."""

from pathlib import Path
from typing import Annotated

import typer

import triton_builder
from triton_builder.cli import output, progress
from triton_builder.cli.options import BuiltFor, Json, RepositoryArgument, S3Options, Verbose, pairs
from triton_builder.core.arguments import ManifestKind

DestinationArgument = Annotated[str, typer.Argument(help="What Triton polls: s3://BUCKET/PREFIX, or a folder.")]
Force = Annotated[
    bool, typer.Option("--force", help="Switch even if some requests will then fail, or deploy finds other embeddings.")
]


def deploy(
    repository: RepositoryArgument,
    destination: DestinationArgument,
    target: BuiltFor = "auto",
    force: Force = False,
    take_over: Annotated[bool, typer.Option("--take-over", help="Also add versions to hand-written models.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Say what would change, and write nothing.")] = False,
    s3: S3Options = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Publish each changed model as a new version beside the old one, under a running Triton."""
    with progress.running(as_json=as_json, verbose=verbose):
        report = triton_builder.deploy(
            repository, destination, target=target, force=force, take_over=take_over, dry_run=dry_run, s3=pairs(s3)
        )
    output.show_deployment(report, as_json=as_json)


def rollback(
    destination: DestinationArgument,
    to: Annotated[int | None, typer.Option(min=1, help="A deployment's number. Default: the one before.")] = None,
    force: Force = False,
    s3: S3Options = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Serve the models of an earlier deployment again."""
    with progress.running(as_json=as_json, verbose=verbose):
        report = triton_builder.rollback(destination, to=to, force=force, s3=pairs(s3))
    output.show_deployment(report, as_json=as_json)


def deployments(
    destination: DestinationArgument, s3: S3Options = None, as_json: Json = False, verbose: Verbose = False
) -> None:
    """List the deployments to a place, and which of them a rollback can restore."""
    with progress.running(as_json=as_json, verbose=verbose):
        listing = triton_builder.deployments(destination, s3=pairs(s3))
    output.show_deployments(listing, as_json=as_json)


def prune(
    destination: DestinationArgument,
    keep: Annotated[int, typer.Option(min=1, help="The rollbacks in a row that must stay possible.")] = 2,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be deleted.")] = False,
    s3: S3Options = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Delete the deployed versions that neither the server nor the next rollbacks need."""
    with progress.running(as_json=as_json, verbose=verbose):
        report = triton_builder.prune(destination, keep=keep, dry_run=dry_run, s3=pairs(s3))
    output.show_pruning(report, as_json=as_json)


def manifests(
    repository: RepositoryArgument,
    image: Annotated[str, typer.Option(metavar="NAME@DIGEST", help="The image that was made from the repository.")],
    kind: Annotated[ManifestKind, typer.Option(help="A Deployment and a Service, or KServe's object.")] = "deployment",
    name: Annotated[str | None, typer.Option(help="Of the objects. Default: the image's.")] = None,
    namespace: Annotated[str | None, typer.Option(help="Default: kubectl's.")] = None,
    replicas: Annotated[int, typer.Option(min=0, help="Pods.")] = 1,
    cpu: Annotated[str, typer.Option(help="Cores for each pod.")] = "2",
    memory: Annotated[str | None, typer.Option(help="For each pod. Default: a guess from the models' sizes.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="For each pod. Default: what the models need.")] = None,
    file: Annotated[Path | None, typer.Option("--output", "-o", help="Write here, not to stdout.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write the Kubernetes objects that serve an image."""
    with progress.running(as_json=as_json, verbose=verbose):
        from triton_builder.release.manifests import as_yaml

        objects = triton_builder.manifests(
            repository,
            image,
            kind=kind,
            name=name,
            namespace=namespace,
            replicas=replicas,
            cpu=cpu,
            memory=memory,
            gpus=gpus,
            output=file,
        )
    if as_json:
        output.print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        print(f"Wrote {file}." if file else as_yaml(objects).rstrip())
