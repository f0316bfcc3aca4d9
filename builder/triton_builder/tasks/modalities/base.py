"""The interface of a modality."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_builder.core.axes import Axis, size_of
from triton_builder.core.cases import Arrays
from triton_builder.core.contract import corners
from triton_builder.core.errors import InputError
from triton_builder.tasks.original import Original

Row = dict[str, bytes]  # by the task's input


class Modality:
    features: tuple[str, ...]  # by transformers' names, the main one first
    padding_sides: tuple[str, ...] = ()  # to try, if rows may differ in length
    padding_values: Mapping[str, float] = {}

    def __init__(self, original: Original) -> None:
        self._original, self._kind = original, original.project.kind_of_task(original.name)
        self._model = original.project.spec.models[original.task.model]
        self._dims = original.project.dims(original.task.model)
        self.notes: list[str] = []

    def write(self, folder: Path) -> dict[str, Any]:
        """Writes the reader's files, and returns its settings."""
        raise NotImplementedError

    def samples(self) -> tuple[dict[str, Row], dict[str, Row]]:
        """Returns the usual rows and the unusual ones, by what they show."""
        raise NotImplementedError

    def examples(self) -> dict[str, Row]:
        """Returns the rows of the task's own `examples`."""
        name, project = self._original.name, self._original.project
        return {
            file: {project.modality_of(name): project.path(file).read_bytes()} for file in self._original.task.examples
        }

    def expected(self, row: Row) -> Arrays | None:
        """Returns transformers' features, with a batch axis. None if the model cannot take them in one piece."""
        raise NotImplementedError

    @property
    def wiring(self) -> dict[str, str]:
        """The feature for each input of the model: that of its name, the mask for a mask, and else the main one."""
        wiring = {
            name: name if name in self.features else "attention_mask" if one.mask == "attention" else self.features[0]
            for name, one in self._model.inputs.items()
        }
        if list(wiring.values()).count(self.features[0]) != 1 or not set(wiring.values()) <= set(self.features):
            raise InputError(
                f"it has {', '.join(self.features)} to give, and {self._original.task.model} takes {', '.join(wiring)}",
                "Give the inputs those names, with 'argument' for the module's own, and fix others under 'constants'.",
            )
        return wiring

    @property
    def shape(self) -> list[Axis]:
        """That of the main input, without the batch."""
        (main,) = (name for name, feature in self.wiring.items() if feature == self.features[0])
        return self._model.batch_first_shape(main)[1:]

    @property
    def lengths(self) -> list[int]:
        """The least, the usual and the greatest length of the main input's last axis, and the step between lengths."""
        axis = self.shape[-1]
        if isinstance(axis, str) and axis not in self._dims:
            raise InputError(f"the length of its model's input must be a number or a dim, not '{axis}'")
        return [
            *(size_of(axis, sizes) for sizes in corners(self._dims)),
            self._dims[axis].step if isinstance(axis, str) else 1,
        ]
