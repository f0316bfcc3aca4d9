"""Hosts a task as a Triton Python model.

`execute` only admits a request. A thread of its own does the work, so that requests can join it and take turns.
"""

import json
import queue
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

from .admission import Admission
from .calls import ServedModels
from .interfaces import Arrays, BadRequest, Unavailable
from .metrics import Metrics
from .request import Request, Scheduler, Usage
from .rows import require_known, size_of

API_STREAM = "triton-builder-api"  # the id of requests whose errors must name their kind: see serving/api/triton.py
FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
FAILED = "request failed"  # `serve` shows the lines of the log that say this
SECONDS_BETWEEN_REFUSALS_LOGGED = 5


class Cancelled(Exception):
    """The client has left."""


class Server:
    def make_scheduler(self, folder: Path, models: ServedModels, parameters: Mapping[str, str]) -> Scheduler:
        raise NotImplementedError

    def initialize(self, arguments: Mapping[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
        gpu = int(arguments["model_instance_device_id"]) if arguments["model_instance_kind"] == "GPU" else None
        folder = Path(arguments["model_repository"], arguments["model_version"])
        self._name = arguments["model_name"]
        self._input_names = [tensor["name"] for tensor in config["input"]]
        models = ServedModels(gpu, json.loads(parameters.get("called_versions", "{}")))
        self._new_scheduler = lambda: self.make_scheduler(folder, models, parameters)
        self._scheduler = self._new_scheduler()
        self._scheduled: weakref.WeakSet[Request] = weakref.WeakSet()
        self._admission = Admission(int(parameters["max_queue"]))
        self._refusal_logged_at = -float(SECONDS_BETWEEN_REFUSALS_LOGGED)
        try:
            self._metrics: Metrics | None = Metrics(self._name)
        except triton.TritonModelException:
            self._metrics = None
        self._inbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            reply = _Reply(
                request.get_response_sender(), self._record, names_outcome=request.request_id() == API_STREAM
            )
            try:
                require_known(json.loads(request.parameters()), self._input_names)
                inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
                admitted = Request(inputs, reply, reply.usage)
                reply.held.enter_context(self._admission.holding(size_of(inputs)))
            except Exception as error:  # it goes to this client, and the others are served
                reply.fail(error)
            else:
                self._inbox.put(admitted)

    def finalize(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        is_open = True
        while is_open or not self._scheduler.is_idle:
            is_open = is_open and self._take_arrivals()
            self._report_queue()
            self._step()
            self._report_queue()

    def _step(self) -> None:
        """If this thread died, the server would stay ready and answer nothing. So a fault starts the work afresh."""
        try:
            self._scheduler.step()
        except Exception as error:
            for request in list(self._scheduled):
                request.fail(error)
            self._scheduler = self._new_scheduler()

    def _take_arrivals(self) -> bool:
        """Waits for a request if there is no work. Returns False once the model is being unloaded."""
        while self._scheduler.is_idle or not self._inbox.empty():
            if (request := self._inbox.get()) is None:
                return False
            self._scheduler.add(request)
            self._scheduled.add(request)
        return True

    def _report_queue(self) -> None:
        if self._metrics:
            with suppress(triton.TritonModelException):
                self._metrics.set_under_way(self._admission.requests)

    def _record(self, error: Exception | None, usage: Usage, arrived_at: float) -> None:
        outcome, _ = _outcome_and_code(error)
        if self._metrics:
            with suppress(triton.TritonModelException):  # no figure is worth the task's thread
                self._metrics.count(outcome, usage, arrived_at)
        if outcome == "unavailable":  # under overload there are thousands
            if arrived_at - self._refusal_logged_at < SECONDS_BETWEEN_REFUSALS_LOGGED:
                return
            self._refusal_logged_at = arrived_at
        if outcome not in ("answered", "cancelled"):
            triton.Logger.log_warn(f"{FAILED}: {self._name}: {' '.join(_text_of(error).split())[:1000]}")


class _Reply:
    def __init__(
        self, sender: Any, record: Callable[[Exception | None, Usage, float], None], *, names_outcome: bool
    ) -> None:
        self._sender = sender  # dropped at the end, since Triton keeps the request for as long as it lives
        self._record = record
        self._names_outcome = names_outcome
        self._arrived_at = time.monotonic()
        self.usage = Usage()
        self.held = ExitStack()  # until the last response has been sent

    def send(self, outputs: Arrays, *, final: bool) -> None:
        response = triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])
        if final:
            self._end(response, None)
        elif self._sender and (error := self._send(response, flags=0)):
            raise error

    def fail(self, error: Exception) -> None:
        outcome, code = _outcome_and_code(error)
        text = f"{outcome}: {_text_of(error)}" if self._names_outcome else _text_of(error)
        self._end(triton.InferenceResponse(error=triton.TritonError(text, code)), error)

    def is_wanted(self) -> bool:
        if self._sender and self._sender.is_cancelled():
            self.fail(Cancelled("the request was cancelled"))
        return self._sender is not None

    def _end(self, response: Any, error: Exception | None) -> None:
        if self._sender:
            error = self._send(response, FINAL) or error
            self._sender = None
            self.held.close()
            self._record(error, self.usage, self._arrived_at)

    def _send(self, response: Any, flags: int) -> Exception | None:
        try:
            self._sender.send(response, flags=flags)
        except triton.TritonModelException as error:  # the task must outlive a client that has gone
            return RuntimeError(f"its response could not be sent: {error}")
        return None


def _text_of(error: Exception | None) -> str:
    """It may quote a client's text, and Triton takes nothing that is not UTF-8."""
    return str(error).encode(errors="backslashreplace").decode()


def _outcome_and_code(error: Exception | None) -> tuple[str, Any]:
    if error is None:
        return "answered", None
    if isinstance(error, BadRequest):
        return "bad_request", triton.TritonError.INVALID_ARG
    if isinstance(error, Unavailable):
        return "unavailable", triton.TritonError.UNAVAILABLE
    if isinstance(error, Cancelled):
        return "cancelled", triton.TritonError.CANCELLED
    return "failed", triton.TritonError.INTERNAL
