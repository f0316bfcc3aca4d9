"""Sends a model's recorded cases to Triton, and compares the answers with PyTorch's."""

import functools
import logging
import random
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from triton_builder.core.axes import value_at
from triton_builder.core.cases import Arrays, Case, rows_of, sequences_in
from triton_builder.core.contract import BATCH, describe
from triton_builder.core.errors import CheckError, at
from triton_builder.core.manifest import Manifest, Served, called_by_clients
from triton_builder.serving.client import Client, Endpoint, GrpcClient, HttpClient, RequestFailed, new_sequence
from triton_builder.serving.launchers.base import Launcher
from triton_builder.system.cache.store import CASES
from triton_builder.system.case_files import read_cases
from triton_builder.verification.judging import Mismatch
from triton_builder.verification.served import compare_served

log = logging.getLogger(__name__)

MERGE_ATTEMPTS = 6
CONNECTIONS = 32
INTERLEAVED_STEPS = 16
MIXED_CASES = 6


def replay_on_launched(
    launcher: Launcher, repository: Path, manifests: Mapping[str, Manifest], timeout: float
) -> dict[str, Served]:
    with (
        launcher.launch(repository, manifests, timeout=timeout) as server,
        closing(GrpcClient(Endpoint(server.grpc_url, timeout))) as grpc,
        closing(HttpClient(Endpoint(server.http_url, timeout))) as http,
    ):
        try:
            results = {
                name: replay(repository / name, model, [grpc, http], server.kind)
                for name, model in called_by_clients(manifests).items()
            }
        except RequestFailed:
            server.require_alive(seconds=2)  # if it died, its log says more than the broken connection does
            raise
    image, image_id = launcher.image()
    return {name: served.model_copy(update={"image": image, "image_id": image_id}) for name, served in results.items()}


def as_served(manifest: Manifest, client: Client) -> Manifest:
    """Returns the manifest with the version that the server has, since `deploy` numbers versions itself."""
    return manifest.model_copy(update={"version": client.newest_version(manifest.name) or manifest.version})


def batching_model(manifest: Manifest, client: Client) -> tuple[str, int]:
    """The name and the version of the model whose statistics show this one's batches."""
    if inner := manifest.calls[0] if manifest.task and manifest.calls else manifest.part:
        return inner, client.newest_version(inner) or manifest.version
    return manifest.name, manifest.version


def replay(folder: Path, manifest: Manifest, clients: Sequence[Client], server: str) -> Served:
    clients = [one for one in clients if one.protocol == "grpc" or not manifest.decoupled] or clients
    protocols = [client.protocol for client in clients]
    cases = recorded_cases(folder, manifest)
    log.info("%s: replaying its cases over %s", manifest.name, " and ".join(protocols))
    errors, merged = [], None
    with at(manifest.name):
        for client in clients:
            errors += [_replay_sequence(client, manifest, sequence) for sequence in sequences_in(cases)]
        if manifest.max_batch_size or manifest.takes_sequences:
            with at("under concurrent requests"):
                merged, error = _until_merged(clients[0], manifest, cases)
            errors.append(error)
    return Served(
        server=server,
        server_version=clients[0].server_version(),
        protocols=list(protocols),
        cases=len(cases),
        error=max(errors),
        largest_merged_batch=merged,
    )


def _replay_sequence(client: Client, manifest: Manifest, sequence: Sequence[Case]) -> float:
    errors = []
    for case, position in zip(sequence, new_sequence(len(sequence)), strict=True):
        with at(f"at {describe(case.sizes)}" + (f", request {case.step + 1} of a sequence" if case.step else "")):
            place = position if manifest.takes_sequences else None
            inputs = _without_defaults(case, manifest)
            got = client.infer(
                manifest.name, manifest.version, inputs, list(case.outputs), place, decoupled=manifest.decoupled
            )
            errors.append(_error(got, case, manifest, client.protocol))
    return max(errors)


def _without_defaults(case: Case, manifest: Manifest) -> Arrays:
    """Leaves out each input that equals its default, so that the server has to fill it in."""
    inputs = dict(case.inputs)
    for tensor in manifest.contract.inputs:
        if tensor.default is not None and (inputs[tensor.name] == value_at(tensor.default, case.sizes)).all():
            del inputs[tensor.name]
    return inputs


def _until_merged(client: Client, manifest: Manifest, cases: Sequence[Case]) -> tuple[int | None, float]:
    """Sends more and more requests at once, until the server's statistics show that it merged some."""
    rows = manifest.contract.dims[BATCH].min if manifest.max_batch_size else 1
    send = _interleave_sequences if manifest.takes_sequences else _send_rows
    can_merge = manifest.dynamic_batching and 2 * rows <= manifest.max_batch_size
    batching = batching_model(manifest, client)
    before, errors = client.executions(*batching), []
    pool = ThreadPoolExecutor(CONNECTIONS)
    try:
        for attempt in range(1, MERGE_ATTEMPTS + 1):
            errors.append(send(pool, client, manifest, cases, 2**attempt))
            after = client.executions(*batching)
            merged = max((size for size in after if size > rows and after[size] > before.get(size, 0)), default=None)
            if merged or not can_merge:
                break
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a model that hangs
    return merged, max(errors)


def _send_rows(pool: Executor, client: Client, manifest: Manifest, cases: Sequence[Case], copies: int) -> float:
    """Sends the rows of a case as requests of their own. Where lengths may mix, it sends those of several cases."""
    rows = manifest.contract.dims[BATCH].min
    # Several different rows show a mix-up, and small ones are quick.
    chosen = sorted(cases, key=lambda case: (case.sizes[BATCH] < 2 * rows, case.bytes))[
        : MIXED_CASES if manifest.ragged else 1
    ]
    infer = functools.partial(client.infer, manifest.name, manifest.version, decoupled=manifest.decoupled)
    sent = []
    for case in chosen * copies:
        starts = range(0, case.sizes[BATCH] - rows + 1, rows)
        parts = [rows_of(case.inputs, slice(start, start + rows)) for start in starts]
        whole = Case(case.sizes, {}, rows_of(case.outputs, slice(len(parts) * rows)))
        sent.append((whole, [pool.submit(infer, part, list(case.outputs)) for part in parts]))
    return max(
        _error(_joined([one.result() for one in answers]), whole, manifest, client.protocol) for whole, answers in sent
    )


def _interleave_sequences(
    pool: Executor, client: Client, manifest: Manifest, cases: Sequence[Case], copies: int
) -> float:
    """Each connection sends the sequences in another order and cut to other lengths, so that they start at any time."""
    sequences = sequences_in(cases)

    def connection(index: int) -> float:
        ordered = random.Random(index).sample(sequences, len(sequences))
        return max(_replay_sequence(client, manifest, one[: INTERLEAVED_STEPS + index]) for one in ordered)

    return max(pool.map(connection, range(2 * copies)))


def _joined(answers: Sequence[Arrays]) -> Arrays:
    try:
        return {name: np.concatenate([answer[name] for answer in answers]) for name in answers[0]}
    except (ValueError, KeyError) as error:
        raise CheckError(f"the rows of one case came back in different shapes: {error}") from error


def _error(got: Arrays, case: Case, manifest: Manifest, protocol: str) -> float:
    try:
        return compare_served(got, case.outputs, manifest)
    except Mismatch as mismatch:
        raise CheckError(
            f"Triton's answer over {protocol} differs from PyTorch's: {mismatch}",
            "Check that the server holds this very build.",
            code=mismatch.result.code,
        ) from mismatch


def recorded_cases(folder: Path, manifest: Manifest) -> list[Case]:
    """Returns the recorded cases as clients send them: with batching, a [batch] tensor becomes [batch, 1]."""

    def widen(arrays: Arrays) -> Arrays:
        return {name: array[:, None] if array.ndim == 1 else array for name, array in arrays.items()}

    def as_sent(case: Case) -> Case:
        rows, sizes = (slice(1), {BATCH: 1}) if manifest.takes_sequences else (slice(None), {})
        inputs, outputs = (widen(rows_of(arrays, rows)) for arrays in (case.inputs, case.outputs))
        return Case(case.sizes | sizes, inputs, outputs, step=case.step)

    cases = read_cases(folder / CASES)
    return list(map(as_sent, cases)) if manifest.max_batch_size else cases
