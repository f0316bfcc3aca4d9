"""Replays a published repository's recorded cases on Triton."""

import os
import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from triton_builder.cache.digests import Digests
from triton_builder.cache.store import Cache, cache_folder
from triton_builder.errors import CheckError, InputError, MachineError, abridge
from triton_builder.jobs.arguments import require_choice
from triton_builder.jobs.report import ModelReport, Report
from triton_builder.repository.guards import notes_on_strays
from triton_builder.repository.manifest import Manifest, Served
from triton_builder.repository.publish import Repository
from triton_builder.serving.client import CLIENTS, Client
from triton_builder.serving.launchers import ServerChoice, choose_launcher
from triton_builder.serving.replay import replay, replay_on_launched
from triton_builder.serving.server import DEFAULT_TIMEOUT, Protocol


def validate(
    repository: str | os.PathLike[str],
    *,
    server: ServerChoice = "auto",
    url: str | None = None,
    protocol: Protocol | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Report:
    """Check a repository on a launched Triton, or on the one at `url`. Needs neither code nor checkpoints."""
    require_choice("server", server, ServerChoice)
    require_choice("protocol", protocol or "grpc", Protocol)
    if (url and server != "auto") or (protocol and not url):
        raise InputError("--url names a running Triton: it goes with --protocol, and not with --server")
    published, cache = Repository(Path(repository)), Cache(cache_folder())
    published.open()
    manifests = _whole_models(published, cache.digests)
    results: Mapping[str, Served]
    if url:
        with closing(_connect(url, protocol, timeout)) as client:
            results = {
                name: replay(published.root / name, model, [client], "remote") for name, model in manifests.items()
            }
    else:
        launcher = choose_launcher(server, cache.folder)
        launcher.require_can_serve(manifests)
        results = replay_on_launched(launcher, published.root, manifests, timeout)
    models = [
        ModelReport.of(manifests[name].model_copy(update={"level": "served", "served": served}), "validated")
        for name, served in results.items()
    ]
    others = [folder.name for folder in published.folders() if folder.name not in manifests]
    notes = [f"Not written by triton-builder, so not validated: {abridge(others)}."] if others else []
    return Report(repository=published.root, models=models, notes=notes + notes_on_strays(published))


def _whole_models(repository: Repository, digests: Digests) -> dict[str, Manifest]:
    manifests = repository.manifests()
    if not manifests:
        raise InputError(
            f"{repository.root} holds no model that triton-builder wrote", "Run triton-builder build first."
        )
    for name, manifest in manifests.items():
        if altered := manifest.altered_files(repository.root / name, digests.file):
            raise CheckError(f"{name}: changed or missing since it was built: {abridge(altered)}", "Build it again.")
    return manifests


def _connect(url: str, protocol: Protocol | None, timeout: float) -> Client:
    found = re.fullmatch(r"(?:(grpc|http)://)?([\w.\-]+:\d{1,5}|\[[\da-fA-F:]+\]:\d{1,5})/?", url)
    if not found:
        raise InputError(f"'{url}' is not the address of a server", "Write HOST:PORT, such as localhost:8001.")
    failures = []
    for name, connect in CLIENTS.items():
        if (protocol or found[1] or name) == name:
            try:
                with closing(connect(found[2], min(timeout, 10))) as probe:
                    probe.server_version()
                return connect(found[2], timeout)
            except CheckError as error:
                failures.append(f"\n  {error.message}")
    raise MachineError(f"no Triton answers at {found[2]}{''.join(failures)}", "Start one, or leave out --url.")
