"""Measures a repository's models from the client's side, on a launched Triton or a running one."""

import dataclasses
import itertools
import logging
import math
import re
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from triton_builder.core.arguments import (
    PathLike,
    as_list,
    require_choice,
    require_file_name,
    require_positive,
    split_url,
)
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import CheckError, InputError, machine_errors
from triton_builder.core.manifest import Manifest
from triton_builder.performance.measurement.measurement import Load, Measurement
from triton_builder.performance.measurement.model_memory import megabytes_by_model
from triton_builder.performance.measurement.payloads import (
    VARIANTS,
    Payload,
    recorded_sizes,
    require_known_dims,
    sizes_to_send,
    swept_payloads,
    varied_sequence,
)
from triton_builder.performance.measurement.results import (
    BenchReport,
    Interrupted,
    Percentile,
    Result,
    as_csv,
    failures_of,
)
from triton_builder.performance.measurement.task_payloads import task_payloads, without_text_checks
from triton_builder.serving.catalog import Catalog, open_catalog
from triton_builder.serving.client import CLIENTS, Client, Endpoint, RequestFailed, connect
from triton_builder.serving.hand_written.guessing import guessed_inputs
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT, Launcher, Protocol
from triton_builder.serving.launchers.choice import ServerChoice, launcher_for
from triton_builder.serving.replay import as_served
from triton_builder.system.cache.store import cache_folder
from triton_builder.system.files import write_atomically
from triton_builder.system.row_files import Data, data_of
from triton_builder.system.saved import read_saved, require_room_to_save

log = logging.getLogger(__name__)

MOST_CONCURRENCY = 1024
FEWEST_REQUESTS = 4
DEFAULT_REGRESSION = 10.0  # percent


@machine_errors()
def bench(
    repository: PathLike | None = None,
    *,
    models: Sequence[str] = (),
    concurrency: Sequence[int] = (),
    request_rate: Sequence[float] = (),
    batch: Sequence[int] = (),
    dims: Mapping[str, Sequence[int]] | None = None,
    mixed: bool = False,
    data: PathLike | None = None,
    column: str | None = None,
    shared_memory: bool = False,
    window: float = 1.0,
    max_seconds: float = 30.0,
    latency_budget: float | None = None,
    percentile: Percentile = "p95",
    baseline: PathLike | None = None,
    max_regression: float | None = None,
    save: PathLike | None = None,
    csv: PathLike | None = None,
    server: ServerChoice = "auto",
    image: str | None = None,
    url: str | None = None,
    protocol: Protocol | None = None,
    headers: Mapping[str, str] | None = None,
    tls: bool = False,
    ca_cert: PathLike | None = None,
    client_cert: PathLike | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> BenchReport:
    """Measures a repository's models, or with only a `url`, those of that server.

    A missed budget, a regression, a failed request or a wrong answer does not raise: it is listed in `failures`.
    """
    require_choice("server", server, ServerChoice)
    require_choice("protocol", protocol or "grpc", Protocol)
    require_choice("percentile", percentile, Percentile)
    require_positive(window=[window], max_seconds=[max_seconds], concurrency=concurrency, request_rate=request_rate)
    if max(concurrency, default=0) > MOST_CONCURRENCY:
        raise InputError(f"concurrency can be at most {MOST_CONCURRENCY}")
    if (slowest := min(request_rate, default=math.inf)) * max_seconds < FEWEST_REQUESTS:
        raise InputError(f"at {slowest:g} requests a second, {max_seconds:g} s bring too few", "Raise --max-seconds.")
    if batch and BATCH in (dims or {}):
        raise InputError("the batch is given twice, by --batch and by --dim")
    if max_regression is not None and not baseline:
        raise InputError("--max-regression has nothing to compare with", "Name saved results with --baseline.")
    if save:
        require_file_name(Path(save), ".json")
        require_room_to_save(BenchReport, Path(save), "bench")
    if csv:
        require_file_name(Path(csv), ".csv")
    endpoint = _endpoint(timeout, headers or {}, tls, ca_cert, client_cert)
    if (url and (server != "auto" or image)) or (endpoint.tls and not url):
        raise InputError("--url names a running Triton: TLS goes with it, and --server and --image do not")
    old = read_saved(BenchReport, Path(baseline), "bench") if baseline else None
    connect_to_url = (lambda: _remote(url, endpoint, protocol)) if url else None
    catalog = open_catalog(repository, connect_to_url, as_list(models))
    chosen = catalog.chosen(as_list(models))
    for note in () if models else catalog.notes:
        log.warning("%s", note)
    requests = data_of(data, column)
    if requests:
        chosen = [without_text_checks(one) for one in chosen if one.task or models]
        if not chosen or not all(one.task for one in chosen):
            raise InputError("--data drives tasks only", "Give a tensor model sizes with --dim.")
    needed = catalog.with_needs(chosen)
    launcher = None if url else launcher_for(needed.values(), server, cache_folder(), image)
    swept = dict(dims or {}) | ({BATCH: batch} if batch else {})
    sweeps = {name: list(dict.fromkeys(sizes)) for name, sizes in swept.items()}
    require_known_dims(chosen, sweeps)
    workloads = [
        (one, payloads) for one in chosen for payloads in _workloads(catalog, one, sweeps, requests, mixed=mixed)
    ]
    base = Load(shared_memory=shared_memory, window=window, max_seconds=max_seconds)
    loads = [dataclasses.replace(base, concurrency=count) for count in concurrency or ([] if request_rate else [1])]
    loads += [dataclasses.replace(base, request_rate=rate) for rate in request_rate]
    loads = list(dict.fromkeys(loads))
    if shared_memory and launcher and launcher.kind == "docker":
        raise InputError(
            "a launched container has shared memory of its own", "Run one with --ipc=host, and pass --url."
        )
    crashes: list[str] = []
    reaching = (
        _launched(launcher, catalog.root, needed, endpoint, protocol, crashes.append)
        if launcher and catalog.root
        else _running(str(url), endpoint, protocol)
    )
    results: list[Result] = []
    memory: dict[str, float] = {}
    count, interrupted = len(workloads) * len(loads), False
    try:
        with reaching as (client, server_pid):
            version = client.server_version()
            for result in _sweep(client, workloads, loads):
                results.append(result)
            memory = megabytes_by_model(client, needed, server_pid)
    except KeyboardInterrupt:
        if not results:
            raise
        interrupted = True
    slack = (DEFAULT_REGRESSION if max_regression is None else max_regression) / 100
    failures = list(failures_of(results, percentile, latency_budget, old, slack))
    if len(results) < count:
        ending = "it was interrupted" if interrupted else "the server stopped answering"
        failures.append(f"{ending} after {len(results)} of {count} measurements")
    failures += crashes
    kind = launcher.kind if launcher else "remote"
    report = BenchReport(
        server=kind,
        server_version=version,
        results=results,
        failures=failures,
        interrupted=interrupted,
        memory_mb=memory,
    )
    if csv:
        write_atomically(Path(csv), as_csv(results).encode())
    if save and old and Path(save).resolve() == Path(str(baseline)).resolve():
        # A regression must not become the baseline, and what was not measured this time stays in it.
        if not failures:
            write_atomically(Path(save), _with_the_rest_of(old, report).as_json())
    elif save and interrupted and Path(save).exists():
        write_atomically(Path(save), _with_the_rest_of(read_saved(BenchReport, Path(save), "bench"), report).as_json())
    elif save:
        write_atomically(Path(save), report.as_json())
    if interrupted:
        raise Interrupted(report)
    return report


def _with_the_rest_of(old: BenchReport, new: BenchReport) -> BenchReport:
    rest = [earlier for earlier in old.results if not any(map(earlier.same_setting, new.results))]
    return new.model_copy(update={"results": new.results + rest})


def _sweep(
    client: Client, workloads: Sequence[tuple[Manifest, list[Payload]]], loads: Sequence[Load]
) -> Iterator[Result]:
    """Yields a result for each workload and load. It stops early if the server is gone, keeping the results so far."""
    numbers = itertools.count(1)
    for manifest, payloads in workloads:
        measurement = Measurement(client, as_served(manifest, client), payloads)
        for load in loads:
            log.info("%s: measuring (%d of %d)", manifest.name, next(numbers), len(workloads) * len(loads))
            yield (result := measurement.run(load))
            try:
                if result.errors:
                    client.server_version()
            except RequestFailed:
                return


def _workloads(
    catalog: Catalog, manifest: Manifest, sweeps: Mapping[str, Sequence[int]], data: Data | None, *, mixed: bool
) -> list[list[Payload]]:
    cases, sizes = catalog.cases(manifest), sizes_to_send(manifest, sweeps)
    if manifest.task:
        each = [task_payloads(manifest, cases, one[BATCH], data) for one in sizes]
        return [list(itertools.chain(*each))] if mixed else each
    if manifest.hand_written:
        each = [
            [Payload(one, guessed_inputs(manifest.contract, one, draw), None) for draw in range(VARIANTS)]
            for one in sizes
        ]
        return [list(itertools.chain(*each))] if mixed else each
    if mixed and manifest.contract.state:
        return [varied_sequence(manifest, cases)]
    if mixed and sweeps.keys() <= {BATCH}:
        sizes = recorded_sizes(manifest, cases, sweeps.get(BATCH, ()))
    each = [swept_payloads(manifest, cases, one, sweeps) for one in sizes]
    # Send each size equally often, however many payloads it has.
    return [[some[turn % len(some)] for some in each for turn in range(max(map(len, each)))]] if mixed else each


def _endpoint(
    timeout: float, headers: Mapping[str, str], tls: bool, ca_cert: PathLike | None, client_cert: PathLike | None
) -> Endpoint:
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
            raise InputError(f"the header {name!r} has characters that a header cannot have")
    authority, own = (Path(path) if path else None for path in (ca_cert, client_cert))
    try:
        context = ssl.create_default_context(cafile=authority) if authority or own else None
        if context and own:
            context.load_cert_chain(own)
    except OSError as error:
        raise InputError(
            f"a certificate cannot be read: {error}", "Give PEM files; the client's has its key too."
        ) from error
    return Endpoint("", timeout, headers, tls or context is not None, authority, own)


@contextmanager
def _launched(
    launcher: Launcher,
    root: Path,
    manifests: Mapping[str, Manifest],
    endpoint: Endpoint,
    protocol: Protocol | None,
    on_crash: Callable[[str], None],
) -> Iterator[tuple[Client, int | None]]:
    """Yields a client, and Triton's process id if it runs on this machine."""
    with launcher.launch(root, manifests, timeout=endpoint.timeout) as running:
        address = running.http_url if protocol == "http" else running.grpc_url
        with closing(CLIENTS[protocol or "grpc"](dataclasses.replace(endpoint, url=address))) as client:
            yield client, running.processes[0].pid
        try:
            running.require_alive()
        except CheckError as crash:
            on_crash(crash.message)  # not raised, so that what was measured is kept


@contextmanager
def _running(url: str, endpoint: Endpoint, protocol: Protocol | None) -> Iterator[tuple[Client, None]]:
    with _remote(url, endpoint, protocol) as client:
        yield client, None


def _remote(url: str, endpoint: Endpoint, protocol: Protocol | None) -> closing[Client]:
    scheme, address = split_url(url, "grpc", "http", "grpcs", "https")
    if protocol and scheme and not scheme.startswith(protocol):
        raise InputError(f"--protocol {protocol} contradicts {url}")
    endpoint = dataclasses.replace(endpoint, url=address, tls=endpoint.tls or scheme.endswith("s"))
    return closing(connect(endpoint, protocol or scheme.removesuffix("s")))
