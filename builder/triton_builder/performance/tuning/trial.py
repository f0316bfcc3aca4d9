"""Tries one candidate: builds and checks it like any model, validates it on a live Triton, then measures it."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.contract import BATCH
from triton_builder.core.errors import BuilderError, CheckError
from triton_builder.core.gpu import Target
from triton_builder.performance.measurement.measurement import Load, Measurement
from triton_builder.performance.measurement.payloads import sizes_to_send, swept_payloads
from triton_builder.performance.measurement.results import Percentile, Result
from triton_builder.performance.measurement.task_payloads import task_payloads, without_text_checks
from triton_builder.performance.tuning.overlay import written_out
from triton_builder.performance.tuning.results import Candidate, Settings
from triton_builder.pipeline.build import build
from triton_builder.serving.client import Endpoint, GrpcClient
from triton_builder.serving.launchers.base import Launcher
from triton_builder.serving.replay import recorded_cases, replay
from triton_builder.serving.repository.publish import Repository
from triton_builder.spec.project import Project
from triton_builder.system.row_files import Data

log = logging.getLogger(__name__)


@dataclass
class Trials:
    spec: Path
    overrides: Sequence[str]
    project: Project
    name: str
    driver: str  # what gets the requests: the model, or a task that calls it
    data: Data | None
    repository: Path
    target: Target
    launcher: Launcher
    sizes: Mapping[str, Sequence[int]]
    load: Load
    budget: float | None
    percentile: Percentile
    timeout: float
    largest_batch: int = 0  # of the spec as it stands

    def run(self, settings: Settings) -> Candidate:
        log.info("%s: trying %s", self.name, Candidate(settings=settings, outcome="refused").label)
        try:
            error, result = self._measured(settings)
        except BuilderError as refusal:
            if not settings and not isinstance(refusal, CheckError):
                raise
            return Candidate(settings=settings, outcome="refused", reason=refusal.message.splitlines()[0])
        if result.errors or result.wrong:
            return Candidate(settings=settings, outcome="refused", reason=f"under load: {result.notes[0]}")
        is_late = self.budget is not None and result.latency(self.percentile) > self.budget
        return Candidate(
            settings=settings, outcome="over budget" if is_late else "measured", error=error, result=result
        )

    def _measured(self, settings: Settings) -> tuple[float, Result]:
        keys = written_out(self.project.spec.models[self.name], settings)
        overrides = [*self.overrides, "gpus=[]"]  # for the GPU that is measured
        overrides += [f"models.{self.name}.{key}={json.dumps(value)}" for key, value in keys.items()]
        # The first build has asked the Hub and S3; every candidate must have those same weights.
        offline, place = bool(settings), self.repository
        build(
            self.spec,
            overrides,
            only=[self.driver],
            server="none",
            repository=place,
            target=self.target,
            offline=offline,
        )
        manifests = Repository(self.repository).manifests()
        tuned, manifest, folder = manifests[self.name], manifests[self.driver], self.repository / self.driver
        self.largest_batch = self.largest_batch or tuned.max_batch_size
        if tuned.max_batch_size != self.largest_batch and not tuned.takes_sequences:
            raise CheckError(f"it cannot be batched: {tuned.unbatchable}")
        cases, (sizes, *_) = recorded_cases(folder, manifest), sizes_to_send(manifest, self.sizes)
        payloads = (
            task_payloads(manifest, cases, sizes[BATCH], self.data)
            if manifest.task
            else swept_payloads(manifest, cases, sizes, self.sizes)
        )
        with (
            self.launcher.launch(self.repository, manifests, timeout=self.timeout) as server,
            closing(GrpcClient(Endpoint(server.grpc_url, self.timeout))) as client,
        ):
            error = max(tuned.error or 0, replay(folder, manifest, [client], server.kind).error)
            checked = without_text_checks(manifest) if manifest.task and self.data else manifest
            return error, Measurement(client, checked, payloads).run(self.load)
