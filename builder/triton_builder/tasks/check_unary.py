"""Writes and checks a task that runs its model once on each row, from the raw bytes to the answer."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from triton_builder.core.cases import Array, Arrays, Case, as_bytes, stacked
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import BuilderError, CheckError, InputError, at, suggest
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.labels import write_labels
from triton_builder.tasks.folder import write_runtime, write_settings
from triton_builder.tasks.modalities.audio import Audio
from triton_builder.tasks.modalities.base import Modality, Row
from triton_builder.tasks.modalities.image import Image
from triton_builder.tasks.modalities.text import Text
from triton_builder.tasks.original import EagerModels, Original
from triton_builder.tasks.outcome import Compared, up_to_tie
from triton_builder.tasks.runtime.ctc import TranscribeCtc
from triton_builder.tasks.runtime.interfaces import BadRequest
from triton_builder.tasks.runtime.unary import UnaryTask, length_of
from triton_builder.tasks.signatures import unary_contract
from triton_builder.tasks.unary_heads import TASKS, expected_answer, head_settings, ties
from triton_builder.verification.judging import Mismatch, Standard, compare

MODALITIES: dict[str, type[Modality]] = {"text": Text, "image": Image, "audio": Audio}
USUAL_OUTPUTS = ("embedding", "logits")
EXACT, ROUNDING = 2e-4, 1e-5  # both sides are PyTorch in fp32


def check_unary(original: Original, folder: Path) -> tuple[list[Compared], dict[str, Any]]:
    """Returns the comparisons, and the fields of the evidence that are its own."""
    project, model = original.project, original.task.model
    kind, medium = project.kind_of_task(original.name), project.modality_of(original.name)
    modality = MODALITIES[medium](original)
    reader, (usual, unusual) = modality.write(folder), modality.samples()
    checker = _Checker(original, modality, folder, reader, next(iter(usual.values())))
    compared = [dataclasses.replace(checker.compared(why, row), is_usual=True) for why, row in usual.items()]
    compared += [checker.compared(why, row) for why, row in unusual.items()]
    compared += [
        dataclasses.replace(checker.compared(why, row), is_private=True) for why, row in modality.examples().items()
    ]
    notes = modality.notes
    if reason := checker.choose_padding([*usual.values(), *unusual.values()]):
        notes.append(f"Only requests of equal length merge, since padding changes its answers: {reason}.")
    if certain := [one.case for one in compared if one.is_usual and not one.proves_nothing]:
        compared.append(checker.merged(certain))
    if kind == "classify":
        write_labels(folder.parent, {"scores": checker.settings["labels"]})
    return compared, {
        "contract": (contract := unary_contract(kind, medium, checker.width)),
        "scales": {"classify": {"scores": 1}, "rerank": {"score": 1}}.get(kind, {}),
        "probabilities": [contract.outputs[0].name] if checker.settings.get("activation", "none") != "none" else [],
        "calls": [model],
        "notes": notes,
    }


def local_unary_task(original: Original, folder: Path) -> Callable[[Arrays], Arrays]:
    modality = MODALITIES[original.project.modality_of(original.name)](original)
    return _Checker(
        original, modality, folder, modality.write(folder), next(iter(modality.samples()[0].values()))
    ).answer


class _Checker:
    def __init__(
        self, original: Original, modality: Modality, folder: Path, reader: dict[str, Any], first: Row
    ) -> None:
        self._original, self._modality, self._folder = original, modality, folder
        self._tolerance = original.project.tolerance(original.name)
        project, model = original.project, original.task.model
        self._kind, declared = project.kind_of_task(original.name), project.spec.models[model].inputs
        self._inputs = {name: (feature, declared[name].served_dtype) for name, feature in modality.wiring.items()}
        outputs = self._run(modality.expected(first) or {})
        self._output = original.task.output or next(
            (one for one in USUAL_OUTPUTS if one in outputs), next(iter(outputs))
        )
        if self._output not in outputs:
            raise InputError(f"{model} has no output '{self._output}'; {suggest(self._output, outputs)}")
        shape = outputs[self._output].shape
        self.width, self._rows = shape[-1], project.dims(model)[BATCH].max
        self.settings: dict[str, Any] = head_settings(original, self._kind, self._output, shape) | {
            "modality": project.modality_of(original.name),
            "reader": reader,
            "model": {
                "name": model,
                "inputs": self._inputs,
                "output": self._output,
                "usual_length": modality.lengths[1],
                "padding_values": dict(modality.padding_values),
            },
        }
        self.settings |= {"convolutions": modality.convolutions} if isinstance(modality, Audio) else {}
        write_runtime(folder, TASKS[self._kind])
        self._task = self._written(None)

    def compared(self, why: str, row: Row) -> Compared:
        inputs, errors = {name: as_bytes([[value]]) for name, value in row.items()}, {}
        with at(why):
            got, pieces = self.answer(inputs), self._task.reader.read(row)
            with reported_as(InputError, "transformers cannot read it"):
                features = self._modality.expected(row)
            if features is None:
                assert isinstance(self._modality, Audio)
                expected, logits = {"text": as_bytes([[self._modality.long_transcript(row)]])}, None
            else:
                own = {name: pieces[0][name][None].astype(array.dtype) for name, array in features.items()}
                errors, logits = _errors(own, features, "the features"), self._run(features)[self._output]
                expected = expected_answer(self._original, self._kind, self.settings, logits, features)
            if isinstance(self._task, TranscribeCtc):
                in_fp32, on_a_server = _certain_texts(self._task, expected, pieces, logits, self._tolerance)
                errors |= _errors(got, in_fp32, "the answer")
                expected = on_a_server
            else:
                errors |= _errors(got, expected, "the answer")
        return Compared(Case({BATCH: 1}, inputs, expected, why), errors)

    def choose_padding(self, rows: Sequence[Row]) -> str | None:
        """Lets the task pad if that changes no output of the model. Otherwise returns what it changes."""
        if self._rows == 1 or not self._modality.padding_sides:
            return None
        pieces = sorted((self._task.reader.read(row)[0] for row in rows), key=length_of)
        batches = [[pieces[0], pieces[len(pieces) // 2]], [pieces[1], pieces[-1]]]
        batches += [pieces[start : start + self._rows] for start in range(0, len(pieces) - 1, self._rows)]
        reasons = []
        for side in self._modality.padding_sides:
            self._task = self._written(side)
            try:
                for batch in batches:
                    for piece, padded in zip(batch, self._task.run(batch), strict=True):
                        alone = self._task.run([piece])[0]
                        compare({self._output: padded}, {self._output: alone}, Standard(EXACT, {self._output: 1}))
            except (Mismatch, InputError) as mismatch:
                reasons.append(str(mismatch))
            else:
                return None
        self._task = self._written(None)
        return reasons[0]

    def merged(self, cases: Sequence[Case]) -> Compared:
        """Sends the cases as the rows of one request."""
        inputs, expected = stacked([case.inputs for case in cases]), stacked([case.outputs for case in cases])
        with at(why := "a shared batch"):
            errors = _errors(self.answer(inputs), expected, "the answer")
        return Compared(Case({BATCH: len(cases)}, inputs, expected, why), errors)

    def _written(self, padding_side: str | None) -> UnaryTask:
        self.settings["model"]["padding_side"] = padding_side
        write_settings(self._folder, self.settings)
        return TASKS[self._kind](self._folder, EagerModels(self._original), self._rows, self._rows)

    def _run(self, features: Arrays) -> Arrays:
        inputs = {name: features[feature].astype(dtype) for name, (feature, dtype) in self._inputs.items()}
        return self._original.run(self._original.task.model, inputs)

    def answer(self, inputs: Arrays) -> Arrays:
        (answer,) = self._task.answer([inputs])
        if isinstance(answer, BadRequest):
            raise InputError(str(answer))
        if isinstance(answer, Exception):
            raise answer if isinstance(answer, BuilderError) else CheckError(f"it fails: {answer!r}")
        return dict(answer)


def _certain_texts(
    task: TranscribeCtc, expected: Arrays, pieces: Sequence[Any], logits: Array | None, tolerance: float
) -> tuple[Arrays, Arrays]:
    """Returns the transcript up to the first tie that would change it: in PyTorch, and on a server."""
    frames = task.joined([task.run([piece])[0] for piece in pieces], pieces) if logits is None else logits[0]
    second, best = np.argsort(frames, -1)[:, -2:].T

    def before_tie(limit: float) -> str | None:
        for frame in np.flatnonzero(ties(frames, limit)):
            flipped = np.where(np.arange(len(best)) == frame, second, best)
            if task.spelt(flipped) != task.spelt(best):
                return task.spelt(best[:frame])
        return None

    def certain(limit: float) -> Arrays:
        return {"text": as_bytes([[up_to_tie(expected["text"].item().decode(), before_tie(limit))]])}

    return certain(min(ROUNDING, tolerance)), certain(tolerance)


def _errors(got: Arrays, expected: Arrays, what: str) -> dict[str, float]:
    try:
        return compare(got, expected, Standard(EXACT, {"score": 1, "scores": 1}))
    except Mismatch as mismatch:
        raise CheckError(
            f"the task and transformers differ in {what}: {mismatch}",
            "The model's own processor does something that a task does not. Remove the task.",
        ) from None
