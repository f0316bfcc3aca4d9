"""Hosts a single-pass task."""

from collections.abc import Mapping
from pathlib import Path

from . import server
from .calls import ServedModels
from .rounds import Rounds
from .single_pass import SinglePass


class Server(server.Server):
    kind: type[SinglePass]

    def make_scheduler(self, folder: Path, models: ServedModels, parameters: Mapping[str, str]) -> Rounds:
        max_rows, rows_per_call_cost = int(parameters["most_merged_rows"]), int(parameters["rows_per_call_cost"])
        return Rounds(self.kind(folder, models, max_rows, rows_per_call_cost))
