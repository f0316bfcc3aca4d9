"""Hosts a decoding task."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from . import server
from .calls import ServedModels
from .decoding import Decoding
from .engine import Engine


class Server(server.Server):
    kind: type[Decoding]

    def make_scheduler(self, folder: Path, models: ServedModels, parameters: Mapping[str, str]) -> Engine:
        task = self.kind(folder)
        settings = dataclasses.replace(task.decoder, batch=int(parameters["most_merged_rows"]))
        return Engine(models, settings, task.loop_for)
