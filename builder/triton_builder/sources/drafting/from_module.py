"""Finds inputs and sizes that a module accepts, by running it."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from triton_builder.core.contract import BATCH, Sizes
from triton_builder.sources.drafting.draft import BATCH_SIZES, Block, Draft, Noted, model_block
from triton_builder.sources.drafting.guesses import Guess, guesses_for
from triton_builder.sources.eager.binding import Binding
from triton_builder.sources.eager.examples import synthetic
from triton_builder.sources.eager.onnx_program import OnnxProgram
from triton_builder.sources.eager.outputs import name_outputs
from triton_builder.sources.eager.tensors import to_tensors
from triton_builder.spec.schema import Input

log = logging.getLogger(__name__)

MOST_TRIES = 200
USUAL_LENGTHS = (32, 224, 4000)
Inputs = Mapping[str, Guess]


def draft(module: torch.nn.Module, source: Block, name: str, form: str) -> Draft:
    guesses, is_declared = guesses_for(module), isinstance(module, OnnxProgram)
    if found := running_inputs(module, guesses, USUAL_LENGTHS if is_declared else USUAL_LENGTHS[:1]):
        inputs, dims, outputs = found
        names: object = outputs
        if shared := set(outputs) & set(inputs):
            names = {f"{key}_out" if key in shared else key: index for index, key in enumerate(outputs)}
        model = model_block(name, form, {key: fields_of(guess) for key, guess in inputs.items()}, names)
        what = "The dims' sizes" if is_declared else "The inputs and their sizes"
        note = f"{what} are guesses that the model accepts. Make them what your clients send."
        return Draft(name, source, dims, Block({name: model}), [note])
    unknown = {key: Noted(fields_of(_placeholder(choices[0], is_declared)), "TODO") for key, choices in guesses.items()}
    dims = Block({BATCH: BATCH_SIZES})
    note = "The model ran on no input that was tried. Fill in each TODO, and give every named axis a dim."
    return Draft(name, source, dims, Block({name: model_block(name, form, unknown, None)}), [note])


def running_inputs(
    module: torch.nn.Module, guesses: Mapping[str, Sequence[Guess]], lengths: Sequence[int]
) -> tuple[Inputs, Block, list[str]] | None:
    """Returns the first guesses on which the module runs, their dims, and the names of its outputs."""
    combinations = (dict(zip(guesses, choice, strict=True)) for choice in itertools.product(*guesses.values()))
    for inputs in itertools.islice(combinations, MOST_TRIES):
        for length in lengths:
            usual = {dim: BATCH_SIZES["opt"] if dim == BATCH else length for dim in _dims_of(inputs)}
            if outputs := _outputs(module, inputs, usual):
                return inputs, Block({dim: _sizes(module, inputs, usual, dim) for dim in usual}), outputs
    return None


def _placeholder(guess: Guess, is_declared: bool) -> Guess:
    return guess if is_declared else Guess("float32", (BATCH, "TODO"), argument=guess.argument)


def _dims_of(inputs: Inputs) -> list[str]:
    return list(dict.fromkeys(axis for guess in inputs.values() for axis in guess.shape if isinstance(axis, str)))


def fields_of(guess: Guess) -> dict[str, Any]:
    fields = dataclasses.asdict(guess).items()
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields if value is not None}


def _outputs(module: torch.nn.Module, inputs: Inputs, sizes: Sizes) -> list[str]:
    """Runs the module and returns the names of its outputs, or no names if it fails."""
    try:
        arrays = {key: synthetic(key, Input(**fields_of(guess)), sizes, 0, 0) for key, guess in inputs.items()}
        with torch.no_grad():
            results = name_outputs(module(*_arguments(inputs, to_tensors(arrays, "cpu"))), None)
    except Exception as error:  # a model may reject an input with any exception
        log.debug("%s at %s: %s", dict(inputs), sizes, error)
        return []
    return list(results)


def _arguments(inputs: Inputs, tensors: Mapping[str, torch.Tensor]) -> list[Any]:
    paths = {name: (guess.argument or name).split(".") for name, guess in inputs.items()}
    parameters = list(dict.fromkeys(path[0] for path in paths.values()))
    return Binding(paths, {}, parameters, {}).arguments(tensors)[0]


def _sizes(module: torch.nn.Module, inputs: Inputs, usual: Sizes, dim: str) -> dict[str, int]:
    opt = usual[dim]

    def first_that_runs(*sizes: int) -> int:
        return next((size for size in sizes if _outputs(module, inputs, usual | {dim: size})), opt)

    if dim != BATCH and first_that_runs(opt + 1) == opt:
        return {"min": opt, "opt": opt, "max": opt}  # it may want multiples of something, which the user knows
    smaller = (2**power for power in range(opt.bit_length() - 1))
    larger = [BATCH_SIZES["max"]] if dim == BATCH else [8 * opt, 4 * opt, 2 * opt][2 * (opt > 100) :]
    return {"min": first_that_runs(*smaller), "opt": opt, "max": first_that_runs(*larger)}
