"""Runs a decoding task as a Triton Python model. Its loop has a thread of its own, so that requests can join it."""

import dataclasses
import json
import queue
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

from .calls import ServedModels, as_triton_error
from .decoding import Decoding
from .engine import DecodeLoop, Engine
from .interfaces import Arrays

FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class Server:
    kind: type[Decoding]

    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._task = self.kind(Path(arguments["model_repository"], arguments["model_version"]))
        rows = int(json.loads(arguments["model_config"])["parameters"]["most_merged_rows"]["string_value"])
        gpu = int(arguments["model_instance_device_id"]) if arguments["model_instance_kind"] == "GPU" else None
        self._engine = Engine(ServedModels(gpu), dataclasses.replace(self._task.decoder, batch=rows))
        self._inbox: queue.SimpleQueue[tuple[DecodeLoop, _Reply] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._decode, daemon=True)
        self._thread.start()

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            reply = _Reply(request.get_response_sender())
            try:
                loops = self._task.loops({tensor.name(): tensor.as_numpy() for tensor in request.inputs()}, reply)
            except Exception as error:  # it goes to this client, and the others are served
                reply.fail(error)
            else:
                for loop in loops:
                    self._inbox.put((loop, reply))

    def finalize(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _decode(self) -> None:
        is_open = True
        while is_open or not self._engine.is_idle:
            if is_open and (self._engine.is_idle or not self._inbox.empty()):
                is_open = self._admit()
            else:
                self._engine.step()

    def _admit(self) -> bool:
        if arrival := self._inbox.get():
            self._engine.add(*arrival)
        return arrival is not None


class _Reply:
    def __init__(self, sender: Any) -> None:
        self._sender = sender  # dropped at the end, since Triton keeps the request for as long as it lives

    def send(self, outputs: Arrays, *, final: bool) -> None:
        self._respond(final, output_tensors=[triton.Tensor(name, array) for name, array in outputs.items()])

    def fail(self, error: Exception) -> None:
        self._respond(True, error=as_triton_error(error))

    def is_wanted(self) -> bool:
        if self._sender and self._sender.is_cancelled():
            self._respond(True, error=triton.TritonError("the request was cancelled", triton.TritonError.CANCELLED))
        return self._sender is not None

    def _respond(self, final: bool, **fields: object) -> None:
        if sender := self._sender:
            self._sender = None if final else sender
            try:
                sender.send(triton.InferenceResponse(**fields), flags=FINAL if final else 0)
            except triton.TritonModelException as error:  # the loop must outlive a client that has gone
                triton.Logger.log_warn(f"a response could not be sent: {error}")
