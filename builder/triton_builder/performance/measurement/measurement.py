"""Measures one model under one load: warm up, run until stable, check answers."""

import functools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from triton_builder.core.cases import Arrays
from triton_builder.core.contract import BATCH, describe
from triton_builder.core.errors import CheckError
from triton_builder.core.manifest import Manifest
from triton_builder.performance.measurement import streams
from triton_builder.performance.measurement.generator import Lane, Send, Traffic
from triton_builder.performance.measurement.payloads import Payload
from triton_builder.performance.measurement.results import Result
from triton_builder.performance.measurement.shared_memory import registered
from triton_builder.performance.measurement.statistics import (
    STABLE_WINDOWS,
    Mark,
    is_stable,
    keeps_up,
    last_edges,
    latency_of,
    server_times,
    token_times,
)
from triton_builder.serving.client import Client, Request, RequestFailed, new_sequence
from triton_builder.serving.replay import batching_model
from triton_builder.system.event_loop import wait_for
from triton_builder.verification.judging import Mismatch

log = logging.getLogger(__name__)

OPEN_LOOP_LANES = 128
FEWEST_IN_WINDOW = 10
BUSY_CLIENT = 0.7  # of the one core that Python can use


@dataclass(frozen=True)
class Load:
    concurrency: int | None = None
    request_rate: float | None = None
    shared_memory: bool = False
    window: float = 1.0
    max_seconds: float = 30.0


class Measurement:
    def __init__(self, client: Client, manifest: Manifest, payloads: Sequence[Payload]) -> None:
        self._client, self._manifest, self._payloads = client, manifest, payloads
        self._outputs = [tensor.name for tensor in manifest.contract.for_clients.outputs]
        self._streams = streams.can_stream(manifest, [payload.inputs for payload in payloads])
        self._send: Send = functools.partial(streams.receive, client) if self._streams else client.send
        self._requests = [self._encode(payload, {}) for payload in payloads]
        self._idle = list(self._idle_answers())

    def run(self, load: Load) -> Result:
        traffic = Traffic(self._send, load.request_rate)
        with self._lanes(load) as lanes, traffic.flowing(lanes):
            marks = self._windows(traffic, load, max(FEWEST_IN_WINDOW, 2 * (load.concurrency or 0)))
        start, end = last_edges(marks)[0], marks[-1]
        samples, seconds = traffic.samples[start.samples : end.samples], end.time - start.time
        errors = [sample.error for sample in traffic.samples if sample.error is not None]
        faults = [fault for checked in traffic.spot_checks if (fault := self._fault(*checked, load))]
        stable = is_stable(traffic.samples, marks, open_loop=bool(load.request_rate))
        notes = [f"The first error: {errors[0]}"] if errors else []
        notes += [f"The first wrong answer: {faults[0]}."] if faults else []
        is_down = all(sample.error for sample in traffic.samples[marks[-2].samples : end.samples])
        kept_up = is_down or not load.request_rate or keeps_up(traffic.samples, marks, load.request_rate)
        if is_down:
            notes.append("It was cut short: every request of a window failed.")
        elif not stable:
            notes.append(f"It was not stable after {load.max_seconds:g} s; bench's --max-seconds gives it longer.")
        has_answers = all(payload.answers for payload in self._payloads)
        notes += _caveats(len(samples), (end.cpu - start.cpu) / seconds, kept_up=kept_up, has_answers=has_answers)
        rows = sum(self._payloads[sample.payload].sizes.get(BATCH, 1) for sample in samples if sample.error is None)
        return Result(
            model=self._manifest.name,
            fingerprint=self._manifest.fingerprint,
            protocol=self._client.protocol,
            shared_memory=load.shared_memory,
            sizes=list({describe(payload.sizes): payload.sizes for payload in self._payloads}.values()),
            concurrency=load.concurrency,
            request_rate=load.request_rate,
            throughput=rows / seconds,
            latency_ms=latency_of(samples),
            requests=len(traffic.samples),
            errors=len(errors),
            checked=len(traffic.spot_checks),
            wrong=len(faults),
            reference="pytorch" if has_answers else "idle server",
            stable=stable,
            kept_up=kept_up,
            server=server_times(start.server, end.server),
            notes=notes,
            tokens=token_times(samples, seconds),
        )

    def _encode(self, payload: Payload, shared: Any) -> Any:
        inputs = streams.as_stream(payload.inputs) if self._streams else payload.inputs
        request = self._client.request(self._manifest.name, self._manifest.version, inputs, self._outputs, shared)
        return replace(request, decoupled=self._manifest.decoupled)

    def _decoded(self, answer: Any) -> Arrays:
        if self._streams:
            return streams.whole_answer(self._client.decode(answer.responses, self._outputs))
        return self._client.decode(answer, self._outputs)

    def _in_sequence(self, requests: Sequence[Request]) -> Sequence[Request]:
        """Returns the requests as one new sequence, if the model takes sequences."""
        if not self._manifest.takes_sequences:
            return requests
        pairs = zip(requests, new_sequence(len(requests)), strict=True)
        return [replace(request, position=position) for request, position in pairs]

    def _idle_answers(self) -> Iterator[Arrays]:
        for payload, request in zip(self._payloads, self._in_sequence(self._requests), strict=True):
            try:
                yield self._decoded(wait_for(self._send(request)))
            except RequestFailed as error:
                raise CheckError(f"{self._manifest.name} fails at {describe(payload.sizes)}: {error}") from error

    @contextmanager
    def _lanes(self, load: Load) -> Iterator[list[Lane]]:
        count, in_order = load.concurrency or OPEN_LOOP_LANES, self._manifest.takes_sequences
        if not load.shared_memory:
            yield [Lane(self._in_sequence(self._requests), lambda _, answer: answer, in_order) for _ in range(count)]
            return
        with ExitStack() as regions:
            inputs = regions.enter_context(registered(self._client, [payload.inputs for payload in self._payloads]))
            for slot in range(len(self._payloads)):
                inputs.fill(slot)

            def lane() -> Lane:
                outputs = regions.enter_context(registered(self._client, self._idle))
                requests = [
                    self._encode(payload, {**inputs.placement(slot), **outputs.placement(slot)})
                    for slot, payload in enumerate(self._payloads)
                ]
                return Lane(self._in_sequence(requests), lambda slot, _: outputs.read(slot), in_order)

            yield [lane() for _ in range(count)]

    def _windows(self, traffic: Traffic, load: Load, fewest: int) -> list[Mark]:
        """Runs windows until they are stable or time is up, and returns their edges.

        The first window is a warm-up and is left out.
        """
        samples, deadline = traffic.samples, time.perf_counter() + load.max_seconds
        marks: list[Mark] = []
        while len(marks) < 2 or time.perf_counter() < deadline:
            count = len(samples)
            time.sleep(load.window)
            # Past the deadline one answer is enough, so that a slow model still gets a figure.
            while len(samples) < count + (fewest if time.perf_counter() < deadline else 1):
                traffic.require_flowing()
                time.sleep(0.01)
            marks.append(Mark(time.perf_counter(), time.process_time(), len(samples), self._statistics()))
            is_down = len(marks) > 1 and all(sample.error for sample in samples[count:])
            if is_down or is_stable(samples, marks, open_loop=bool(load.request_rate)):
                break
        return marks

    def _statistics(self) -> Any:
        try:
            return self._client.statistics(*batching_model(self._manifest, self._client))
        except RequestFailed as error:  # a gateway may pass inference only
            log.debug("no statistics: %s", error)
            return None

    def _fault(self, payload: int, answer: Any, load: Load) -> str | None:
        got = answer if load.shared_memory else self._decoded(answer)
        try:
            self._payloads[payload].require_right(got, self._idle[payload], self._manifest)
        except Mismatch as mismatch:
            return str(mismatch)
        return None


def _caveats(count: int, busy: float, *, kept_up: bool, has_answers: bool) -> Iterator[str]:
    if busy > BUSY_CLIENT:
        yield f"The client is the bottleneck: it used {busy:.0%} of a core. Run several, or send larger batches."
    elif not kept_up:
        yield "The server does not keep up with this rate, so the latency grows for as long as the run lasts."
    if count < STABLE_WINDOWS * FEWEST_IN_WINDOW:
        yield f"The figures rest on {count} answer{'' if count == 1 else 's'}; raise --max-seconds."
    if not has_answers:
        yield "No case was recorded for these requests, so answers were compared with the idle server's, not PyTorch's."
