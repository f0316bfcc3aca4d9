"""Makes the requests that drive a task: its recorded mix of ordinary inputs, or the user's own data."""

from collections.abc import Sequence

from triton_builder.core.cases import Case, stacked
from triton_builder.core.contract import BATCH
from triton_builder.core.manifest import Manifest
from triton_builder.performance.measurement.payloads import Payload
from triton_builder.serving.typed_inputs import requests_in
from triton_builder.system.row_files import Data

MOST_REQUESTS = 1000


def task_payloads(manifest: Manifest, recorded: Sequence[Case], rows: int, data: Data | None) -> list[Payload]:
    """Returns a request of so many rows that starts at each case."""
    cases = requests_in(data, manifest, MOST_REQUESTS) if data else recorded[: manifest.usual_cases or 1]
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
