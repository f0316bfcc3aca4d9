"""Chooses the requests that both sides are sent, and sends them."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from triton_builder.core.cases import Arrays, Case, sequences_in
from triton_builder.core.contract import describe
from triton_builder.core.errors import InputError, at
from triton_builder.core.manifest import Manifest
from triton_builder.serving.client import Client, RequestFailed, new_sequence
from triton_builder.serving.typed_inputs import request_of, requests_in
from triton_builder.system.row_files import Data, files_in

log = logging.getLogger(__name__)

MOST_REQUESTS = 1000
TENSOR_FILES = (".npz", ".safetensors")
Answer = Arrays | RequestFailed


def named(cases: Sequence[Case], kind: str) -> list[Case]:
    """Returns the cases with `why` saying which each is."""
    return [dataclasses.replace(case, why=f"{kind} {number} ({_about(case)})") for number, case in enumerate(cases, 1)]


def _about(case: Case) -> str:
    text = next((array.flat[0] for array in case.inputs.values() if array.dtype.kind == "O" and array.size), b"\0")
    words = text[:60].decode(errors="replace")
    return repr(words) if words.isprintable() else describe(case.sizes)


def own_requests(manifest: Manifest, data: Data) -> list[Case]:
    """Texts and files for a model that takes strings, and files of tensors for any other."""
    files = files_in(data.path) if data.path.is_dir() else {data.path.name: data.path}
    tensor_files = {name: file for name, file in files.items() if file.suffix.lower() in TENSOR_FILES}
    if not tensor_files:
        return requests_in(data, manifest, MOST_REQUESTS)
    cases = []
    for name, file in itertools.islice(tensor_files.items(), MOST_REQUESTS):
        with at(name):
            try:
                arrays = dict(np.load(file)) if file.suffix.lower() == ".npz" else safetensors.numpy.load_file(file)
            except (ValueError, EOFError, safetensors.SafetensorError) as error:
                raise InputError(f"it cannot be read: {error}") from error
            inputs = {tensor.name for tensor in manifest.contract.inputs}
            given = {key: array for key, array in arrays.items() if key in inputs} or arrays
            cases.append(Case({}, request_of(manifest, given), {}, name))
    return cases


def answers_to(cases: Sequence[Case], client: Client, manifest: Manifest) -> list[Answer]:
    answers: list[Answer] = []
    outputs = [tensor.name for tensor in manifest.contract.for_clients.outputs]
    for sequence in sequences_in(cases):
        for case, position in zip(sequence, new_sequence(len(sequence)), strict=True):
            place = position if manifest.takes_sequences else None
            try:
                answer = client.infer(
                    manifest.name, manifest.version, _for(manifest, case), outputs, place, decoupled=manifest.decoupled
                )
            except RequestFailed as error:
                answers.append(error)
            else:
                answers.append(answer)
    return answers


def _for(manifest: Manifest, case: Case) -> Arrays:
    """A text is asked for whole and without sampling, since only then can two be compared."""
    if manifest.task != "generate":
        return case.inputs
    rows = len(next(iter(case.inputs.values())))
    inputs = {name: array for name, array in case.inputs.items() if name != "stream"}
    return {"temperature": np.zeros([rows, 1], np.float32)} | inputs
