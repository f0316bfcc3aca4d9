"""Validates a model that has no recorded answers, as far as that goes."""

import logging

from triton_builder.core.cases import Arrays, Case, dtype_name
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import CheckError
from triton_builder.core.manifest import Manifest
from triton_builder.serving.client import Client, Position, RequestFailed, new_sequence
from triton_builder.serving.reports import ModelReport

log = logging.getLogger(__name__)


def probe(client: Client, manifest: Manifest, case: Case) -> ModelReport:
    log.info("%s: sending it a guessed request", manifest.name)
    if not client.newest_version(manifest.name):
        raise CheckError(f"{manifest.name} is not served there")
    position = new_sequence(1)[0] if manifest.takes_sequences else Position()
    outputs = [tensor.name for tensor in manifest.contract.outputs]
    try:
        answer = client.infer(
            manifest.name, manifest.version, case.inputs, outputs, position, decoupled=manifest.decoupled
        )
    except RequestFailed as error:
        answered, note = (
            False,
            f"It is loaded, but was not tried: it refuses a guessed request ({error.message[:300]}).",
        )
    else:
        _require_as_configured(manifest, case, answer)
        answered, note = True, "It has no manifest, so its answer was compared with its config, and with no original."
    return ModelReport(
        name=manifest.name,
        status="validated" if answered else "not tried",
        format=manifest.format,
        precision=None,
        max_batch_size=manifest.max_batch_size,
        level="answers" if answered else "loads",
        error=None,
        tolerance=manifest.tolerance,
        served=None,
        notes=[note],
    )


def _require_as_configured(manifest: Manifest, case: Case, answer: Arrays) -> None:
    rows = {BATCH: case.sizes[BATCH]} if manifest.max_batch_size else {}
    for tensor in [tensor for tensor in manifest.contract.outputs if tensor.name in answer and not manifest.decoupled]:
        array = answer[tensor.name]
        shape = [rows.get(axis, -1) if isinstance(axis, str) else axis for axis in tensor.shape]
        fits = array.ndim == len(shape) and all(size in (-1, own) for size, own in zip(shape, array.shape, strict=True))
        if not fits or dtype_name(array) != tensor.dtype:
            raise CheckError(
                f"{manifest.name}: '{tensor.name}' comes as {dtype_name(array)} {list(array.shape)}, "
                f"and its config says {tensor.dtype} {shape}",
                "Correct the config.",
            )
