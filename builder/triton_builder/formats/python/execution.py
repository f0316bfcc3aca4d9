"""Calls a Python model's `execute`, and collects the responses that it returns or sends."""

import asyncio
import inspect
import time
from collections.abc import Awaitable
from typing import Any

from triton_builder.core.errors import InputError
from triton_builder.formats.python.backend_utils import InferenceRequest, InferenceResponse, InferenceResponseSender

MOST_SILENT_SECONDS = 120


def responses_to(instance: Any, request: InferenceRequest, *, decoupled: bool) -> list[InferenceResponse]:
    sender, returned = request.sender, instance.execute([request])
    if inspect.iscoroutine(returned):
        returned = asyncio.run(_with_its_tasks(returned, sender))
    if returned is None or returned == [None]:
        _wait_for_the_last(sender)
        if not decoupled and len(sender.responses) != 1:
            raise InputError(f"it sends {len(sender.responses)} responses to one request", "Set decoupled: true.")
        return sender.responses
    if decoupled:
        raise InputError("a decoupled model's execute must return None", "Send through request.get_response_sender().")
    if not (isinstance(returned, list) and len(returned) == 1 and hasattr(returned[0], "output_tensors")):
        raise InputError("its execute must return a list with one InferenceResponse for each request")
    return returned


async def _with_its_tasks(execution: Awaitable[Any], sender: InferenceResponseSender) -> Any:
    """Triton's event loop outlives `execute`, so the tasks that it has started may still send."""
    returned = await execution
    while returned is None and not sender.is_complete.is_set():
        if not (others := asyncio.all_tasks() - {asyncio.current_task()}):
            break
        await asyncio.wait(others, timeout=0.05)
    return returned


def _wait_for_the_last(sender: InferenceResponseSender) -> None:
    """Only a thread of the model's own can send once `execute` has returned."""
    count, heard = len(sender.responses), time.monotonic()
    while not sender.is_complete.wait(0.05):
        if len(sender.responses) > count:
            count, heard = len(sender.responses), time.monotonic()
        if time.monotonic() - heard > (MOST_SILENT_SECONDS if sender.is_taken else 0):
            raise InputError(
                "its execute returns no responses, and sends none that ends the request",
                "Return them, or send the last with flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL.",
            )
