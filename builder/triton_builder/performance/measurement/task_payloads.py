"""Makes the requests that drive a task: its recorded mix of ordinary inputs, or the user's own data."""

import itertools
import logging
from collections.abc import Sequence

from triton_builder.core.cases import Case, stacked
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import InputError, at
from triton_builder.core.manifest import Manifest
from triton_builder.performance.measurement.payloads import Payload
from triton_builder.serving.typed_inputs import request_of
from triton_builder.system.row_files import Data

log = logging.getLogger(__name__)

MOST_REQUESTS = 1000


def task_payloads(manifest: Manifest, recorded: Sequence[Case], rows: int, data: Data | None) -> list[Payload]:
    """Returns a request of so many rows that starts at each case."""
    cases = _own_cases(manifest, data) if data else recorded[: manifest.usual_cases or 1]
    turns = ([cases[(first + row) % len(cases)] for row in range(rows)] for first in range(len(cases)))
    payloads = []
    for turn in turns:
        inputs, answers = stacked([case.inputs for case in turn]), stacked([case.outputs for case in turn])
        payloads.append(Payload({BATCH: len(next(iter(inputs.values())))}, inputs, answers or None))
    return payloads


def without_text_checks(manifest: Manifest) -> Manifest:
    """On data that no check has seen, a tie may rightly decide a text or a label either way."""
    texts = [one.name for one in manifest.contract.outputs if one.dtype != "float32"]
    return manifest.model_copy(update={"random_outputs": texts})


def _own_cases(manifest: Manifest, data: Data) -> list[Case]:
    names = [tensor.name for tensor in manifest.contract.inputs]
    main = "text" if "text" in names else names[0]  # a reranker's first is its query
    cases = []
    with at(str(data.path)):
        for place, values in itertools.islice(data.rows(main, names), MOST_REQUESTS + 1):
            with at(place):
                cases.append(Case({}, request_of(manifest, values), {}))
        if not cases:
            raise InputError("it holds no request")
    if len(cases) > MOST_REQUESTS:
        log.warning("%s: only its first %d requests are sent", data.path, MOST_REQUESTS)
    return cases[:MOST_REQUESTS]
