"""Runs a model on guessed requests, to find what neither its config nor its file shows.

A guess may be no sound request, so a failure counts only beside a request of the same kind that works.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.axes import shape_at
from triton_builder.core.cases import Array, Arrays, rows_of
from triton_builder.core.contract import BATCH, Sizes, describe
from triton_builder.core.errors import InputError
from triton_builder.linting.findings import NotExamined, Problem, Result
from triton_builder.linting.tensors import fit, model_dims
from triton_builder.serving.hand_written.described import LENGTH, contract_of
from triton_builder.serving.hand_written.guessing import guessed_inputs
from triton_builder.verification.measures.whole import relative_error

Run = Callable[[Arrays], Arrays]  # takes and returns tensors as the back end sees them

LENGTHS = (32, 16, 64, 128, 224, 256, 384, 512, 1000, 4000, 16_000, *range(1, 16), 20, 24, 28, 30, 40, 48, 50, 77, 100)
ROWS = (1, 2, 3, 4, 8)
MOST_ELEMENTS = 2**22
# Beyond rounding, also in fp16, and beyond the scales that dynamic quantization shares between rows.
MIXED = 0.05


class Trials:
    def __init__(self, name: str, config: pb.ModelConfig, run: Run) -> None:
        self._name = name
        self._config = config
        self._run = run
        self._errors: dict[str, str] = {}  # by sizes
        self.working_inputs: Arrays | None = None  # as the back end sees them

    def results(self) -> Iterator[Result]:
        config = self._config
        if (
            config.HasField("sequence_batching")
            or config.batch_input
            or any(one.allow_ragged_batch for one in config.input)
        ):
            yield NotExamined("how it runs, since it takes sequences or ragged batches")
            return
        try:
            self._contract = contract_of(self._name, config)
        except InputError as error:
            yield NotExamined(f"how it runs: {error.message}")
            return
        sizes = next((sizes for sizes in self._candidates() if self._answer(sizes) is not None), None)
        if sizes is None:
            yield NotExamined(
                f"how it runs, since it fails on guessed inputs: {next(iter(self._errors.values()), 'too large')}"
            )
            return
        self.working_inputs = self._as_fed(guessed_inputs(self._contract, sizes))
        faults = list(self._wrong_outputs(sizes)) or list(self._other_rows(sizes))
        yield from faults
        yield from self._other_lengths(sizes)
        if config.HasField("dynamic_batching") and config.max_batch_size > 1 and not faults:
            yield from self._mixed_rows(sizes)

    def _candidates(self) -> Iterator[Sizes]:
        dims = self._contract.dims
        rows = [count for count in ROWS if count <= dims[BATCH].max] if BATCH in dims else [1]
        for count, length in itertools.product(
            rows, dict.fromkeys([dims[LENGTH].opt, *LENGTHS]) if LENGTH in dims else [1]
        ):
            sizes = {name: size for name, size in ((BATCH, count), (LENGTH, length)) if name in dims}
            if self._is_small(sizes):
                yield sizes

    def _other_rows(self, sizes: Sizes) -> Iterator[Problem]:
        """Without batching, a first axis that varies need not be rows."""
        for count in [count for count in (1, 2, 3) if count <= self._config.max_batch_size and count != sizes[BATCH]]:
            other = sizes | {BATCH: count}
            if self._answer(other) is None:
                problem = f"it runs on {sizes[BATCH]} rows and fails on {count}: {self._errors[describe(other)]}"
                yield Problem("sizes", problem, "Export it with a dynamic batch axis.", ("max_batch_size",))
                return
            if wrong := list(self._wrong_outputs(other)):
                yield from wrong
                return

    def _other_lengths(self, sizes: Sizes) -> Iterator[Problem]:
        """Most models have a least and a greatest length, or a step. Only one that takes a single length is wrong."""
        if LENGTH not in sizes:
            return
        length = sizes[LENGTH]
        others = [
            sizes | {LENGTH: other} for other in (2 * length, length // 2, length + 1, length - 1, 3 * length) if other
        ]
        tried = [other for other in others if self._is_small(other)]
        if len(tried) > 2 and all(self._answer(other) is None for other in tried):
            name = next(tensor.name for tensor in self._contract.inputs if LENGTH in tensor.shape)
            error = self._errors[describe(tried[0])]
            problem = f"'{name}' may have any length, and of those tried only {length} runs: {error}"
            yield Problem(
                "sizes", problem, "Export it with that axis dynamic, or put its size in dims.", ("input", name)
            )

    def _wrong_outputs(self, sizes: Sizes) -> Iterator[Problem]:
        answer = self._answer(sizes) or {}
        for tensor in [tensor for tensor in self._config.output if tensor.name in answer]:
            shape, near = list(answer[tensor.name].shape), ("output", tensor.name)
            dims = model_dims(tensor)
            if self._config.max_batch_size and shape[:1] != [sizes[BATCH]]:
                problem = (
                    f"for {sizes[BATCH]} rows '{tensor.name}' has the shape {shape}, so clients get wrong parts of it"
                )
                yield Problem(
                    "mixing", problem, "Return the batch as its first axis, or set max_batch_size to 0.", near
                )
            elif not fit(shape[1:] if self._config.max_batch_size else shape, dims):
                problem = f"'{tensor.name}' comes out as {shape}, and the config says {dims}"
                yield Problem("shape", problem, "Correct its dims. With batching, they leave out the batch.", near)

    def _mixed_rows(self, sizes: Sizes) -> Iterator[Result]:
        count = min(self._config.max_batch_size, 3)
        inputs = guessed_inputs(self._contract, sizes | {BATCH: count})
        try:
            together, again = self._run(self._as_fed(inputs)), self._run(self._as_fed(inputs))
            alone = [self._run(self._as_fed(rows_of(inputs, slice(row, row + 1)))) for row in range(count)]
        except Exception as error:  # a model may fail with any exception
            yield NotExamined(f"whether rows mix: {_cause(error)}")
            return
        for name, array in together.items():
            if _difference(again[name], array) > 0.001 or any(one[name].shape[1:] != array.shape[1:] for one in alone):
                yield NotExamined(f"whether rows mix in '{name}', which varies by itself")
            elif (change := _difference(np.concatenate([one[name] for one in alone]), array)) > MIXED:
                problem = f"a row's '{name}' changes by {change:.0%} with the other clients' rows in its batch"
                fix = (
                    "Remove dynamic_batching, or what the model computes across rows, such as a norm in training mode."
                )
                yield Problem("mixing", problem, fix, ("dynamic_batching",))

    def _answer(self, sizes: Sizes) -> Arrays | None:
        try:
            return self._run(self._as_fed(guessed_inputs(self._contract, sizes)))
        except Exception as error:  # a model may fail with any exception
            self._errors[describe(sizes)] = _cause(error)
            return None

    def _as_fed(self, inputs: Arrays) -> Arrays:
        """Applies the config's reshapes."""
        fed = dict(inputs)
        for tensor in [tensor for tensor in self._config.input if tensor.name in fed and tensor.HasField("reshape")]:
            array = fed[tensor.name]
            rows = array.shape[:1] if self._config.max_batch_size else ()
            open_sizes = (
                size for size, given in zip(array.shape[len(rows) :], tensor.dims, strict=True) if given == -1
            )
            fed[tensor.name] = array.reshape(
                *rows, *(next(open_sizes) if size == -1 else size for size in tensor.reshape.shape)
            )
        return fed

    def _is_small(self, sizes: Sizes) -> bool:
        return sum(math.prod(shape_at(tensor.shape, sizes)) for tensor in self._contract.inputs) <= MOST_ELEMENTS


def _difference(have: Array, want: Array) -> float:
    if have.shape != want.shape:
        return math.inf
    if want.dtype.kind != "f":
        return float(np.mean(have != want)) if want.size else 0
    return relative_error(np.nan_to_num(have), np.nan_to_num(want))


def _cause(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]
