"""The interface of a medium."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_builder.core.axes import Axis
from triton_builder.core.cases import Arrays
from triton_builder.core.contract import Dim
from triton_builder.core.errors import InputError
from triton_builder.tasks.reference import LibraryReference
from triton_builder.tasks.runtime.interfaces import OutsideDims, Row
from triton_builder.tasks.runtime.request import Reader, Usage

Samples = dict[str, Row]  # by what each shows
SHORTER = 0.9  # the share of a sample that is tried next, if the model's dim is too small for it


class Medium:
    name: str  # that of the task's input
    features: tuple[str, ...]  # by transformers' names, the main one first
    example: dict[str, str | int]  # a request, as `infer` takes it
    padding_sides: tuple[str, ...] = ()  # to try, if rows may differ in length
    padding_values: Mapping[str, float] = {}

    def __init__(self, reference: LibraryReference, model: str | None = None) -> None:
        """`model` gets the features. By default it is the one that the task calls."""
        self._reference = reference
        self._model_name = model or reference.task.model
        self._model = reference.project.spec.models[self._model_name]
        self._dims = reference.project.dims(self._model_name)
        self.notes: list[str] = []

    def write(self, folder: Path) -> None:
        """Writes what the runtime's reader loads."""
        raise NotImplementedError

    def usual_samples(self) -> Samples:
        raise NotImplementedError

    def unusual_samples(self) -> Samples:
        raise NotImplementedError

    def examples(self) -> Samples:
        """Returns the rows of the task's own `examples`."""
        project = self._reference.project
        return {file: {self.name: project.path(file).read_bytes()} for file in self._reference.task.examples}

    def fitting(self, rows: Samples, reader: Reader) -> Samples:
        """Returns the samples, each cut down until the dims take it. One that they never take is left out."""
        kept = {}
        for why, row in rows.items():
            shorter: Row | None = row
            while shorter is not None and not _fits(shorter, reader):
                shorter = self.shortened(shorter)
            if shorter is not None:
                kept[why] = shorter
        return kept

    def shortened(self, row: Row) -> Row | None:
        """Returns a sample with less of its text or its audio, unless nothing would be left."""
        return None

    def for_library(self, row: Row) -> Any:
        """Returns a row's text or file as its library takes it."""
        raise NotImplementedError

    def pipeline_parts(self) -> dict[str, Any]:
        """Returns its tokenizer or processor, as an argument of a transformers pipeline."""
        raise NotImplementedError

    def completed(self, features: Arrays) -> Arrays:
        """Returns a library's features for one row with those that it leaves out, at a size that the model takes."""
        return features

    @property
    def wiring(self) -> dict[str, str]:
        """The feature for each input of the model: that of its name, the mask for a mask, and else the main one."""
        main, wiring = self.features[0], {}
        for name, declared in self._model.inputs.items():
            unnamed = "attention_mask" if declared.mask == "attention" else main
            wiring[name] = name if name in self.features else unnamed
        if list(wiring.values()).count(main) != 1 or not set(wiring.values()) <= set(self.features):
            raise InputError(
                f"it has {', '.join(self.features)} to give, and {self._model_name} takes {', '.join(wiring)}",
                "Give the inputs those names, with 'argument' for the module's own, and fix others under 'constants'.",
            )
        return wiring

    @property
    def dtypes(self) -> dict[str, str]:
        return {name: declared.served_dtype for name, declared in self._model.inputs.items()}

    def sizes_of(self, axis: int) -> Dim:
        """Returns the sizes of an axis of the main input, counted without the batch."""
        (main,) = (name for name, feature in self.wiring.items() if feature == self.features[0])
        size: Axis = self._model.batch_first_shape(main)[1:][axis]
        if isinstance(size, int):
            return Dim(min=size, opt=size, max=size)
        if size not in self._dims:
            raise InputError(f"the sizes of its model's input must be numbers or dims, not '{size}'")
        return self._dims[size]


def pieces_of(row: Row, reader: Reader) -> list[Arrays]:
    return [dict(features) for features in reader.read(row, Usage())]


def _fits(row: Row, reader: Reader) -> bool:
    try:
        pieces_of(row, reader)
    except OutsideDims:
        return False
    return True
