"""Replays a published repository's recorded cases on Triton."""

import os
from collections.abc import Mapping

from triton_builder.core.errors import machine_errors
from triton_builder.core.manifest import Served, called_by_clients
from triton_builder.serving.catalog import open_catalog
from triton_builder.serving.hand_written.probing import probe
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT, Protocol
from triton_builder.serving.launchers.choice import ServerChoice, launcher_for
from triton_builder.serving.remote import connected, launched, require_one_server
from triton_builder.serving.replay import as_served, replay, replay_on_launched
from triton_builder.serving.reports import Report, reports_of
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.repository.safeguards import notes_on_strangers, notes_on_strays
from triton_builder.system.cache.store import cache_folder


@machine_errors()
def validate(
    repository: str | os.PathLike[str] | None = None,
    *,
    server: ServerChoice = "auto",
    image: str | None = None,
    url: str | None = None,
    protocol: Protocol | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Report:
    """Check a repository on a launched Triton, or on the one at `url`. Needs neither code nor checkpoints.

    A model with no manifest has no recorded answers, so it gets a guessed request and is held to its config.
    """
    require_one_server(server, image, url, protocol)
    catalog = open_catalog(repository, (lambda: connected(url, protocol, timeout)) if url else None)
    manifests = catalog.manifests
    if catalog.root is None or any(manifest.hand_written for manifest in manifests.values()):
        reaching = (
            launched(catalog.root, manifests, server, image, timeout)
            if catalog.root and not url
            else connected(str(url), protocol, timeout)
        )
        with reaching as client:
            models = [probe(client, as_served(one, client), catalog.cases(one)[0]) for one in catalog.chosen()]
        return Report(repository=catalog.root, models=models, notes=catalog.notes)
    published = Repository(catalog.root)
    results: Mapping[str, Served]
    if url:
        with connected(url, protocol, timeout) as client:
            results = {
                name: replay(published.root / name, as_served(manifest, client), [client], "remote")
                for name, manifest in called_by_clients(manifests).items()
            }
    else:
        launcher = launcher_for(manifests.values(), server, cache_folder(), image)
        results = replay_on_launched(launcher, published.root, manifests, timeout)
    notes = notes_on_strangers(published, manifests, "not validated") + notes_on_strays(published)
    return Report(repository=published.root, models=reports_of(manifests, results), notes=notes)
