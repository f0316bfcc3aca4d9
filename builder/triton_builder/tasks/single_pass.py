"""The build side of the tasks that run their model once on each row."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import transformers

from triton_builder.core.cases import OPEN_END, Arrays, Case, as_bytes
from triton_builder.core.contract import BATCH, Tensor, corners
from triton_builder.core.errors import InputError, at, suggest
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.huggingface.encoder import with_own_config
from triton_builder.sources.labels import labels_of
from triton_builder.tasks.builder import TaskBuilder
from triton_builder.tasks.in_process import answer_from
from triton_builder.tasks.media.audio import Audio
from triton_builder.tasks.media.base import Medium, Samples, pieces_of
from triton_builder.tasks.media.image import Image
from triton_builder.tasks.media.text import Text
from triton_builder.tasks.outcome import Compared, errors_against, merged_case
from triton_builder.tasks.reference import EagerModels, LibraryReference
from triton_builder.tasks.runtime.folder import save_settings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.rounds import Rounds
from triton_builder.tasks.runtime.single_pass import ModelSettings, Pass, SinglePass, length_of
from triton_builder.tasks.stand_in import StandIn
from triton_builder.tasks.tensors import columns, contract_of, one_row
from triton_builder.verification.judging import Mismatch, Standard, compare

MEDIA: dict[str, type[Medium]] = {medium.name: medium for medium in (Text, Image, Audio)}
LIBRARY_TOLERANCE = 2e-4  # between the task and its library, which both run PyTorch in fp32
FP32_NOISE = 1e-5  # what an error of this size could change is a tie between those two
NOISY_RUNS = 8


class SinglePassBuilder(TaskBuilder):
    """A kind sets `runtime` and `ranks`, and defines `settings`, `outputs` and `library_answer`.

    It overrides the other hooks where it differs.
    """

    runtime: type[SinglePass]
    server = "single_pass_server"
    usual_outputs: Sequence[str] = ("logits",)  # of its model, if the spec names none
    ranks: Sequence[int]  # that such an output may have
    options: Sequence[Tensor] = ()  # its optional inputs
    scales: dict[str, float] = {}  # by output: the magnitude that its errors are relative to

    def __init__(self, reference: LibraryReference, folder: Path) -> None:
        super().__init__(reference, folder)
        project, model = reference.project, reference.task.model
        self.takes = project.medium_of(reference.name)
        self.shapes = self._output_shapes()
        self.medium = self.make_medium()
        self.medium.write(folder)
        self.notes += self.medium.notes
        save_settings(folder, self.settings())
        self.write()
        inputs = [*columns("string", *project.inputs_of_task(reference.name)), *self.options]
        self.contract = contract_of(inputs, self.outputs())
        self._rows = project.dims(model)[BATCH].max
        self._tolerance = project.tolerance(reference.name)
        self.served = self._with_padding(None)

    # What a kind defines

    def settings(self) -> object:
        """Returns the dataclass that its class in the server loads."""
        raise NotImplementedError

    def outputs(self) -> list[Tensor]:
        raise NotImplementedError

    def library_answer(self, row: Row) -> Row:
        """Calls the library, from the raw text or file to the answer."""
        raise NotImplementedError

    def write(self) -> None:
        """Writes the files that only its kind has."""

    def make_medium(self) -> Medium:
        return MEDIA[self.takes](self.reference)

    def model_outputs(self, names: Sequence[str]) -> list[str]:
        """Returns those that it reads."""
        usual = next((name for name in self.usual_outputs if name in names), names[0])
        return [self.reference.task.output or usual]

    def samples(self) -> tuple[Samples, Samples]:
        """Returns the usual rows and the unusual ones."""
        return self.medium.usual_samples(), self.medium.unusual_samples()

    def cause(self, row: Row, got: Arrays) -> str:
        """Says why the task's answer may differ from the library's, and what to do."""
        name = self.reference.task.model
        (piece, *_), taken = pieces_of(row, self.served.reader), self.medium.wiring.values()
        for feature in self.medium.features:
            if feature not in taken and feature in piece and np.any(piece[feature] != _neutral(feature)):
                return f"The library gives the model {feature}. Add that input to {name}."
        return f"The library does something around the model that this task does not. Clients can call {name} itself."

    def without_ties(self, row: Row, passes: Sequence[Pass], expected: Arrays, tolerance: float) -> Arrays:
        """Returns the answer without the texts that an error of this size in the model's outputs could change."""
        texts = [name for name, array in expected.items() if array.dtype.kind == "O"]
        open_texts = set()
        if texts:
            exact = self._finished(row, passes)
            noisy_answers = [self._finished(row, noisy) for noisy in _with_noise(passes, tolerance)]
            open_texts = {name for name in texts if not all(self._is_alike(one, exact, name) for one in noisy_answers)}
        kept = {name: array for name, array in expected.items() if name not in open_texts}
        return kept or dict.fromkeys(expected, as_bytes([[OPEN_END]]))

    # What a kind may use

    @property
    def output(self) -> str:
        return next(iter(self.shapes))

    @property
    def width(self) -> int:
        return self.shapes[self.output][-1]

    @functools.cached_property
    def config(self) -> Any:
        """The transformers model's, or else what the processor's folder says of the model."""
        if self.reference.model:
            return self.reference.model.config
        saved = self.reference.files.read("config.json")
        kept = ("id2label", "problem_type", "conv_kernel", "conv_stride")
        return transformers.PretrainedConfig(**{key: saved[key] for key in kept if key in saved})

    @property
    def is_plain(self) -> bool:
        """Whether the task calls a transformers model as it is, which a library can then call too."""
        declared, task = self.reference.declared, self.reference.task
        is_changed = declared.module or declared.method != "forward" or declared.constants or task.output
        return self.reference.model is not None and not is_changed

    def labels(self, count: int) -> list[str]:
        reference = self.reference
        given = labels_of(reference.project, reference.task.model, reference.model).get(self.output)
        has_own = reference.model or "id2label" in reference.files.read("config.json")
        named = self.config.id2label if has_own and len(self.config.id2label or ()) == count else {}
        return given or [str(named.get(index, index)) for index in range(count)]

    def stand_in(self, *names: str) -> Any:
        """Returns the spec's model as a transformers model, whose outputs have these names."""

        def run(features: Arrays) -> Arrays:
            whole, dtypes = self.medium.completed(features), self.medium.dtypes
            inputs = {name: whole[own][None].astype(dtypes[name]) for name, own in self.medium.wiring.items()}
            outputs = self.reference.run(self.reference.task.model, inputs)
            return {name: np.atleast_1d(outputs[own][0]) for name, own in zip(names, self.shapes, strict=True)}

        config = transformers.PretrainedConfig(problem_type=self.config.problem_type)
        main = "input_ids" if self.takes == "text" else self.medium.features[0]
        return StandIn(config, main, run).to(self.reference.device)

    def pipeline(self, kind: Any, *names: str, labels: Sequence[str] = (), **parts: Any) -> Any:
        """Returns a transformers pipeline around the model. `names` are those of the outputs that it reads."""
        model = with_own_config(self.reference.model) if self.is_plain else self.stand_in(*names)
        if labels:
            model.config.id2label = dict(enumerate(labels))
        parts |= self.medium.pipeline_parts()
        with mock.patch.object(kind, "check_model_type"):  # it would only log that a stand-in is not on its list
            return kind(model=model, device=self.reference.device, **parts)

    # The check

    def answer(self, request: Arrays) -> Arrays:
        return answer_from(Rounds(self.served), request)

    def compare(self) -> list[Compared]:
        usual, unusual = self._fitting_samples
        compared = [dataclasses.replace(self._compared(why, row), is_usual=True) for why, row in usual.items()]
        compared += [self._compared(why, row) for why, row in unusual.items()]
        for why, row in self.medium.examples().items():
            compared.append(dataclasses.replace(self._compared(why, row), is_private=True))
        if reason := self._choose_padding([*usual.values(), *unusual.values()]):
            self.notes.append(f"Only requests of equal length merge, since padding changes its answers: {reason}.")
        if certain := [one.case for one in compared if one.is_usual and not one.proves_nothing]:
            compared.append(merged_case(self.answer, certain, self._standard(LIBRARY_TOLERANCE)))
        return compared

    def evidence(self) -> dict[str, Any]:
        return {"scales": self.scales, "calls": [self.reference.task.model], "example": self.medium.example}

    def rows_to_check_on(self) -> Samples:
        usual, unusual = self._fitting_samples
        return usual | unusual | self.medium.examples()

    def agrees(self, got: Arrays, answer: Row) -> bool:
        try:
            compare(got, one_row(answer, self.contract.outputs), self._standard(LIBRARY_TOLERANCE))
        except Mismatch:
            return False
        return True

    def _output_shapes(self) -> dict[str, Sequence[int]]:
        """Returns the shapes, for one row, of the model's outputs that it reads."""
        reference, model = self.reference, self.reference.task.model
        outputs = reference.reference.case(model, corners(reference.dims)[1] | {BATCH: 1}).outputs
        names = self.model_outputs(list(outputs))
        for name in names:
            if name not in outputs:
                raise InputError(f"{model} has no output '{name}'; {suggest(name, outputs)}")
        shapes: dict[str, Sequence[int]] = {name: outputs[name].shape for name in names}
        if len(shapes[names[0]]) not in self.ranks:
            raise unfit_output(reference, names[0], shapes[names[0]])
        return shapes

    @functools.cached_property
    def _fitting_samples(self) -> tuple[Samples, Samples]:
        usual, unusual = (self.medium.fitting(rows, self.served.reader) for rows in self.samples())
        if not usual:
            why, row = next(iter(self.medium.usual_samples().items()))
            with at(why):
                self.answer(one_row(row, self.contract.inputs))  # for its error
        return usual, unusual

    def _compared(self, why: str, row: Row) -> Compared:
        with at(why):
            request = one_row(row, self.contract.inputs)
            got = self.answer(request)
            with reported_as(InputError, "its library fails"):
                expected = one_row(self.library_answer(row), self.contract.outputs)
            has_text = any(array.dtype.kind == "O" for array in expected.values())
            passes = [self.served.run([piece])[0] for piece in pieces_of(row, self.served.reader)] if has_text else []
            in_fp32 = self.without_ties(row, passes, expected, min(FP32_NOISE, self._tolerance))
            errors = errors_against(got, in_fp32, self._standard(LIBRARY_TOLERANCE), lambda: self.cause(row, got))
        on_a_server = self.without_ties(row, passes, expected, self._tolerance)
        return Compared(Case({BATCH: 1}, request, on_a_server, why), errors)

    def _choose_padding(self, rows: Sequence[Row]) -> str | None:
        """Lets the task pad where that changes no output of the model. Returns what it changes, if it does."""
        if self._rows == 1 or not self.medium.padding_sides:
            return None
        pieces = sorted((pieces_of(row, self.served.reader)[0] for row in rows), key=length_of)
        alone = [self.served.run([piece])[0].outputs[0] for piece in pieces]
        last = len(pieces) - 1
        # The shortest with the median, a short one with the longest, and then all but the longest in full batches.
        batches = [[0, last // 2], [min(1, last), last]]
        batches += [list(range(last))[start : start + self._rows] for start in range(0, last, self._rows)]
        reasons = []
        for side in self.medium.padding_sides:
            self.served = self._with_padding(side)
            try:
                for batch in batches:
                    for index, padded in zip(batch, self.served.run([pieces[index] for index in batch]), strict=True):
                        standard = Standard(LIBRARY_TOLERANCE, {self.output: 1})
                        compare({self.output: padded.outputs[0]}, {self.output: alone[index]}, standard)
            except (Mismatch, InputError) as mismatch:
                reasons.append(str(mismatch))
            else:
                return None
        self.served = self._with_padding(None)
        return reasons[0]

    def _with_padding(self, side: str | None) -> SinglePass:
        length = self.medium.sizes_of(-1)
        settings = ModelSettings(
            name=self.reference.task.model,
            medium=self.takes,
            features=self.medium.wiring,
            dtypes=self.medium.dtypes,
            outputs=list(self.shapes),
            usual_length=length.opt,
            budget=length.budget,
            padding_values=dict(self.medium.padding_values),
            padding_side=side,
        )
        save_settings(self.folder, settings)
        return self.runtime(self.folder, EagerModels(self.reference), self._rows, self._rows)

    def _standard(self, limit: float) -> Standard:
        return Standard(limit, self.scales, json=self.contract.json_outputs)

    def _finished(self, row: Row, passes: Sequence[Pass]) -> Arrays:
        answer = self.served.finish(row, [self.served.reduced(done) for done in passes])
        return one_row(answer, self.contract.outputs)

    def _is_alike(self, got: Arrays, expected: Arrays, name: str) -> bool:
        """Whether a text is the same. In JSON, scores and boxes may be any."""
        try:
            compare({name: got[name]}, {name: expected[name]}, self._standard(np.inf))
        except Mismatch:
            return False
        return True


def unfit_output(reference: LibraryReference, name: str, shape: Sequence[int]) -> InputError:
    return InputError(
        f"it cannot use '{name}' of {reference.task.model}, which has the shape {list(shape)} for one row",
        "Name another output with the task's 'output'.",
    )


def _neutral(feature: str) -> int:
    """Returns the value at which a model does not miss this feature."""
    return 1 if feature.endswith("mask") else 0


def _with_noise(passes: Sequence[Pass], tolerance: float) -> Iterator[list[Pass]]:
    """Yields the passes with errors in their outputs. Each comes with both signs, so a tie falls both ways."""
    generator = np.random.default_rng(0)
    for _ in range(NOISY_RUNS):
        errors = [
            [tolerance * np.sqrt(np.mean(one**2)) * generator.choice([-1, 1], one.shape) for one in done.outputs]
            for done in passes
        ]
        for sign in (1, -1):
            yield [
                Pass(done.features, [output + sign * error for output, error in zip(done.outputs, own, strict=True)])
                for done, own in zip(passes, errors, strict=True)
            ]
