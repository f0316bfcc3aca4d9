"""The task `classify` in the server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .activations import activated
from .folder import load_settings
from .interfaces import Row
from .single_pass import Pass, SinglePass


@dataclass(frozen=True)
class ClassifySettings:
    activation: str
    labels: list[str]


class Classify(SinglePass):
    def load(self, folder: Path) -> None:
        self._settings = load_settings(folder, ClassifySettings)

    def finish(self, row: Row, passes: Sequence[Pass]) -> Row:
        (logits,) = passes[0].outputs
        return {"scores": activated(logits, self._settings.activation), "label": self._settings.labels[logits.argmax()]}
