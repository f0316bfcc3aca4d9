"""Writes a repository's report."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from triton_builder.core.arguments import PathLike, require_file_name
from triton_builder.core.errors import machine_errors
from triton_builder.core.manifest import called_by_clients
from triton_builder.performance.html.render import render
from triton_builder.performance.measurement.results import BenchReport
from triton_builder.performance.tuning.results import TuneReport
from triton_builder.release.comparison.results import DiffReport
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.repository.safeguards import whole_models
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.files import write_atomically
from triton_builder.system.saved import read_saved

log = logging.getLogger(__name__)


@machine_errors()
def report(
    repository: PathLike,
    output: PathLike = "report.html",
    *,
    bench: Sequence[PathLike] = (),
    tune: Sequence[PathLike] = (),
    diff: Sequence[PathLike] = (),
) -> Path:
    """Writes one self-contained HTML page. `bench`, `tune` and `diff` are files that those commands saved."""
    published, page = Repository(Path(repository)), Path(output)
    require_file_name(page, ".html")
    published.open()
    manifests = called_by_clients(whole_models(published, Cache(cache_folder()).digests))
    benches = [read_saved(BenchReport, path, "bench") for path in _paths(bench)]
    tunes = [read_saved(TuneReport, path, "tune") for path in _paths(tune)]
    diffs = [read_saved(DiffReport, path, "diff") for path in _paths(diff)]
    measured = {result.model for one in benches for result in one.results}
    for name in sorted((measured | {tuned.model for one in tunes for tuned in one.models}) - manifests.keys()):
        log.warning("the results for %s are left out: the repository has no such model", name)
    write_atomically(page, render(published.root.name, manifests, benches, tunes, diffs).encode())
    return page


def _paths(given: Sequence[PathLike] | PathLike) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(path) for path in given]
