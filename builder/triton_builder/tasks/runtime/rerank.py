"""The task `rerank` in the server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .activations import activated
from .folder import load_settings
from .interfaces import Row
from .single_pass import Pass, SinglePass


@dataclass(frozen=True)
class RerankSettings:
    activation: str


class Rerank(SinglePass):
    def load(self, folder: Path) -> None:
        self._settings = load_settings(folder, RerankSettings)

    def finish(self, row: Row, passes: Sequence[Pass]) -> Row:
        (logits,) = passes[0].outputs
        return {"score": activated(logits, self._settings.activation)}
