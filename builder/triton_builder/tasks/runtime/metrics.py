"""A task's own figures in Triton's metrics. Triton's count a request as done once the task has taken it."""

import time
from typing import Any

import triton_python_backend_utils as triton

from .request import Usage

SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
OUTCOMES = ("answered", "bad_request", "unavailable", "cancelled", "failed")


class Metrics:
    def __init__(self, task: str) -> None:
        """Raises TritonModelException if the server has no metrics."""
        self._labels = {"model": task}
        self._families: list[Any] = []  # a family must outlive its metrics
        requests = self._family("requests_total", "COUNTER", "Requests that have ended")
        self._requests = {one: requests.Metric(labels=self._labels | {"outcome": one}) for one in OUTCOMES}
        self._under_way = self._metric("requests_under_way", "GAUGE", "Requests that wait or run")
        self._input_tokens = self._metric("input_tokens_total", "COUNTER", "Tokens of texts and prompts")
        self._output_tokens = self._metric("output_tokens_total", "COUNTER", "Tokens generated")
        self._audio = self._metric("audio_seconds_total", "COUNTER", "Seconds of audio decoded")
        self._duration = self._metric("request_seconds", "HISTOGRAM", "Time to the whole answer")
        self._first_token = self._metric("first_token_seconds", "HISTOGRAM", "Time to the first token")
        self._reported = 0

    def count(self, outcome: str, usage: Usage, arrived_at: float) -> None:
        """Each update is a round trip to the server, so those that change nothing are left out."""
        self._requests[outcome].increment(1)
        if outcome == "answered":
            self._duration.observe(time.monotonic() - arrived_at)
        if usage.first_token_at is not None:
            self._first_token.observe(usage.first_token_at - arrived_at)
        for counter, amount in (
            (self._input_tokens, usage.input_tokens),
            (self._output_tokens, usage.output_tokens),
            (self._audio, usage.audio_seconds),
        ):
            if amount:
                counter.increment(amount)

    def set_under_way(self, requests: int) -> None:
        if requests != self._reported:
            self._under_way.increment(requests - self._reported)  # the task's instances share the gauge
            self._reported = requests

    def _metric(self, name: str, kind: str, description: str) -> Any:
        buckets = {"buckets": SECONDS} if kind == "HISTOGRAM" else {}
        return self._family(name, kind, description).Metric(labels=self._labels, **buckets)

    def _family(self, name: str, kind: str, description: str) -> Any:
        family = triton.MetricFamily(f"triton_builder_{name}", description, getattr(triton.MetricFamily, kind))
        self._families.append(family)
        return family
