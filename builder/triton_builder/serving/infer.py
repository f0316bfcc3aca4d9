"""Sends one request to a model of a repository."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pydantic import Field

from triton_builder.core.cases import Array, Arrays, joined
from triton_builder.core.contract import Frozen
from triton_builder.core.errors import InputError, at, machine_errors
from triton_builder.core.manifest import Manifest
from triton_builder.serving.catalog import open_catalog
from triton_builder.serving.client import Client, Position, RequestRefused, new_sequence
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT, Protocol
from triton_builder.serving.launchers.choice import ServerChoice
from triton_builder.serving.remote import connected, launched, require_one_server
from triton_builder.serving.replay import as_served
from triton_builder.serving.typed_inputs import request_of
from triton_builder.system.event_loop import wait_for
from triton_builder.system.large_arrays import has_nan

log = logging.getLogger(__name__)


class Answer(Frozen):
    model: str
    outputs: dict[str, Any]  # nested lists
    shapes: dict[str, tuple[int, ...]]  # which lists cannot tell past an axis of length 0
    asides: list[str] = Field([], exclude=True)  # the outputs that only accompany the answer


@machine_errors()
def infer(
    repository: str | os.PathLike[str] | None,
    model: str,
    inputs: Mapping[str, Any] | None = None,
    *,
    server: ServerChoice = "auto",
    image: str | None = None,
    url: str | None = None,
    protocol: Protocol | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    on_response: Callable[[Answer], None] | None = None,
) -> Answer:
    """Ask a launched Triton, or the one at `url`. A `Path` among the inputs stands for its file's content.

    Without inputs, it sends a recorded case. `on_response` gets each piece of the answer as it comes.
    """
    require_one_server(server, image, url, protocol)
    catalog = open_catalog(repository, (lambda: connected(url, protocol, timeout)) if url else None, [model])
    (manifest,) = catalog.chosen([model])
    needed = catalog.with_needs([manifest])
    arrays = request_of(manifest, inputs) if inputs else catalog.cases(manifest)[0].inputs
    if not inputs:
        sent = "a guessed request" if manifest.hand_written else "a recorded case"
        log.info("%s: no inputs were given, so %s is sent", model, sent)
    is_one_row = all(len(array) == 1 for array in arrays.values())
    wants_counts = any(name.startswith("return_num_") for name in arrays)  # a stream would give each piece's own
    if on_response and manifest.task and manifest.decoupled and is_one_row and not wants_counts:
        arrays = {"stream": np.array([[True]])} | arrays
    reaching = (
        launched(catalog.root, needed, server, image, timeout)
        if catalog.root and not url
        else connected(str(url), protocol, timeout)
    )
    with reaching as client, at(model):
        served = as_served(manifest, client)
        try:
            outputs = wait_for(_responses(client, served, arrays, on_response))
        except RequestRefused as refusal:
            raise InputError(f"the server refuses it: {refusal.message.removeprefix('400 ')}") from refusal
    if manifest.plans and any(map(has_nan, outputs.values())):
        log.warning("%s: NaN is how a plan answers an index outside its table, or a size between a dim's steps", model)
    return _answer(manifest, outputs)


async def _responses(
    client: Client, manifest: Manifest, inputs: Arrays, on_response: Callable[[Answer], None] | None
) -> Arrays:
    request = dataclasses.replace(
        client.request(manifest.name, manifest.version, inputs, [], {}),
        position=new_sequence(1)[0] if manifest.takes_sequences else Position(),
        decoupled=manifest.decoupled,
    )
    names, pieces = [tensor.name for tensor in manifest.contract.for_clients.outputs], []
    async for response in client.responses(request):
        pieces.append(client.decode([response], names))
        if on_response:
            on_response(_answer(manifest, pieces[-1]))
    whole = joined(pieces)
    if manifest.task:  # a stream's texts and counts add up
        return {name: array.sum(-1, keepdims=True) if len(pieces) > 1 else array for name, array in whole.items()}
    return whole


def _answer(manifest: Manifest, outputs: Arrays) -> Answer:
    return Answer(
        model=manifest.name,
        asides=[tensor.name for tensor in manifest.contract.outputs if tensor.optional],
        outputs={name: _as_lists(array) for name, array in outputs.items()},
        shapes={name: array.shape for name, array in outputs.items()},
    )


def _as_lists(array: Array) -> Any:
    if array.dtype.kind == "O":
        array = np.frompyfunc(lambda text: text.decode(errors="backslashreplace"), 1, 1)(array)
    return array.tolist()
