"""Sends a request to a task in this process, as its server would."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from triton_builder.core.cases import Array, Arrays, joined
from triton_builder.core.errors import BuilderError, CheckError, InputError
from triton_builder.tasks.runtime.interfaces import BadRequest
from triton_builder.tasks.runtime.request import Request, Scheduler, Usage


@dataclass
class Collected:
    """A reply that keeps what it is sent."""

    responses: list[Arrays] = field(default_factory=list)
    error: Exception | None = None

    def send(self, outputs: Mapping[str, Array], *, final: bool) -> None:
        self.responses.append(dict(outputs))

    def fail(self, error: Exception) -> None:
        self.error = error

    def is_wanted(self) -> bool:
        return True


def answer_from(scheduler: Scheduler, inputs: Arrays) -> Arrays:
    """Returns a request's responses, joined."""
    reply = Collected()
    try:
        scheduler.add(Request(inputs, reply, Usage()))
    except BadRequest as error:
        reply.fail(error)
    while not scheduler.is_idle:
        scheduler.step()
    if isinstance(reply.error, BadRequest):
        raise InputError(str(reply.error))
    if isinstance(reply.error, BuilderError):
        raise reply.error
    if reply.error:
        raise CheckError(f"it fails: {type(reply.error).__name__}: {reply.error}") from reply.error
    return joined(reply.responses)
