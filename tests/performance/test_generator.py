"""The load generator against a made-up server, so that nothing depends on how fast this machine is."""

import asyncio
import contextlib
import threading

import pytest

from helpers import wait_for
from triton_builder.performance.measurement.generator import Lane, Sample, Traffic
from triton_builder.performance.measurement.statistics import Mark, is_stable, keeps_up, latency_of, server_times


class Gate:
    """Answers nothing until it is opened."""

    def __init__(self):
        self.opened, self.waiting = threading.Event(), []

    async def send(self, request):
        self.waiting.append(request)
        await asyncio.sleep(0)
        while not self.opened.is_set():
            await asyncio.sleep(0.01)


LANE = Lane(["request"], lambda _, answer: answer)


def flow(rate, lanes, count):
    gate = Gate()
    traffic = Traffic(gate.send, rate)
    with traffic.flowing([LANE] * lanes):
        wait_for(lambda: len(gate.waiting) >= lanes)
        in_flight = len(gate.waiting)
        gate.opened.set()
        wait_for(lambda: len(traffic.samples) >= count)
    return in_flight, traffic.samples


def test_a_closed_loop_keeps_as_many_in_flight_as_it_has_lanes():
    assert flow(None, 3, 10)[0] == 3


def test_an_open_loop_keeps_its_schedule_while_the_server_stalls():
    _, samples = flow(10**6, 1, 2000)
    first, later = samples[0], samples[1999]
    assert later.due - first.due == pytest.approx(0.002, rel=0.1)
    assert samples[1].due < first.answered <= samples[1].sent


@pytest.mark.parametrize("rate", [None, 1000])
def test_an_interrupt_does_not_wait_for_a_server_that_hangs(rate):
    gate = Gate()
    traffic = Traffic(gate.send, rate)
    with contextlib.suppress(KeyboardInterrupt), traffic.flowing([LANE]):
        wait_for(lambda: gate.waiting)
        raise KeyboardInterrupt
    assert traffic.samples == []


def test_a_fault_of_the_client_is_raised():
    gate = Gate()
    gate.opened.set()
    traffic = Traffic(gate.send, None)
    with pytest.RaisesGroup(ZeroDivisionError), traffic.flowing([Lane(["request"], lambda *_: 1 / 0)]):
        wait_for(traffic.require_flowing)


def test_latency_counts_from_when_a_request_was_due_and_leaves_out_failures():
    samples = [Sample(0, 0.5, milliseconds / 1000, 0, None) for milliseconds in range(1, 102)]
    latency = latency_of([*samples, Sample(0, 0, 99, 0, "failed")])
    assert latency.model_dump() == pytest.approx({"mean": 51, "p50": 51, "p90": 91, "p95": 96, "p99": 100})


@pytest.mark.parametrize(
    ("windows", "closed", "opened"),
    [
        ([(10, 5), (10, 1), (10, 1), (10, 1.05)], True, True),
        ([(10, 1), (10, 1), (10, 1.5)], False, False),
        ([(10, 1), (20, 1), (10, 1)], False, True),
        ([(10, 1), (10, 1)], False, False),
    ],
)
def test_stability(windows, closed, opened):
    samples, marks = [], [Mark(0, 0, 0, None)]
    for count, latency in windows:
        samples += [Sample(0, 0, latency, 0, None)] * count
        marks.append(Mark(len(marks), 0, len(samples), None))
    assert [is_stable(samples, marks, open_loop=flag) for flag in (False, True)] == [closed, opened]


@pytest.mark.parametrize(
    ("rate", "answers", "late", "kept_up"),
    [
        (8, 240, 0, True),
        (8, 210, 0, True),  # by chance
        (8, 150, 0, False),  # the queue grows on the server, and every request still leaves on time
        (1000, 29_000, 0, True),
        (1000, 27_000, 0, False),
        (8, 240, 2, False),  # the backlog of a stall is never worked off
    ],
)
def test_keeping_up_for_thirty_seconds(rate, answers, late, kept_up):
    marks = [Mark(0, 0, 0, None), Mark(30, 0, answers, None)]
    assert keeps_up([Sample(0, late, late + 1, 0, None)] * answers, marks, rate) == kept_up


def test_the_servers_times_are_those_between_two_readings():
    def reading(requests, nanoseconds, batches):
        parts = {part: {"ns": str(nanoseconds)} for part in ("queue", "compute_input", "compute_infer")}
        runs = [{"batch_size": str(size), "compute_infer": {"count": str(count)}} for size, count in batches.items()]
        return {"inference_stats": parts | {"success": {"count": str(requests)}}, "batch_stats": runs}

    times = server_times(reading(5, 10**6, {1: 5}), reading(15, 21 * 10**6, {1: 7, 4: 2}))
    assert (times.queue_ms, times.compute_ms, times.batch_sizes, times.mean_batch) == (2, 4, {1: 2, 4: 2}, 2.5)
