"""Guesses each input of a module from its layers, most likely first. An ONNX graph declares its own inputs."""

import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx
import torch

from triton_builder.core.contract import BATCH
from triton_builder.core.errors import InputError
from triton_builder.sources.drafting.arguments import parts_of
from triton_builder.sources.eager.onnx_program import OnnxProgram, identifier

LENGTH = "length"
IMAGE_SIZES = (224, 32, 28, 64, 256)
MOST_LAYERS = 6
# Symbolic axes that exporters leave open, although a model takes one size only or is usually served at one.
USUAL_SIZES = {"channel": 3, "height": 224, "width": 224}


@dataclass(frozen=True)
class Guess:
    dtype: str
    shape: tuple[int | str, ...]
    range: tuple[float, float | str] | None = None
    mask: str | None = None
    argument: str | None = None  # its place in a dict or a tuple


def guesses_for(module: torch.nn.Module) -> dict[str, list[Guess]]:
    if isinstance(module, OnnxProgram):
        declared = {name: _declared(name, value, module.outline.graph) for name, value in module.inputs.items()}
        return {name: [_with_range(name, guess, declared.values())] for name, guess in declared.items()}
    hints = list(dict.fromkeys(guess for layer in _entry_layers(module) for guess in _fed_to(layer)))
    hints += [Guess("float32", (BATCH, LENGTH)), Guess("float32", (BATCH,)), Guess("int64", (BATCH,))]
    guesses = {}
    for parameter in _parameters(module):
        parts = parts_of(module.forward, parameter)
        if not parts:
            guesses[parameter] = list(dict.fromkeys([*_by_name(parameter), *hints]))
        for part in parts:
            name = identifier(f"{parameter}_{part}" if part.isdecimal() or part in guesses else part)
            choices = dict.fromkeys([*_by_name(name), *hints])
            guesses[name] = [replace(guess, argument=f"{parameter}.{part}") for guess in choices]
    return guesses


def within(name: str, module: torch.nn.Module, dtype: str, shape: Sequence[int | str]) -> list[Guess]:
    """Returns guesses for an input whose dtype and shape a config gives, so that only its values are open."""
    if isinstance(module, OnnxProgram):
        own = guesses_for(module).get(name, [])
        # A graph tells its axes apart, and a config does not.
        shapes = [
            tuple(given if given != LENGTH else axis for given, axis in zip(shape, one.shape, strict=True))
            for one in own
            if len(one.shape) == len(shape)
        ]
        return (
            [replace(own[0], shape=shapes[0])]
            if shapes
            else [replace(one, shape=one.shape and tuple(shape)) for one in own]
        )
    plain = Guess(dtype, tuple(shape))
    if "mask" in name.lower() and len(shape) == 2:
        return [replace(plain, mask="padding" if "pad" in name.lower() else "attention")]
    tables = [guess.range for layer in _entry_layers(module) for guess in _fed_to(layer) if guess.range]
    indices = [replace(plain, range=table) for table in tables if dtype.startswith("int") and len(shape) > 1]
    return list(dict.fromkeys([*indices, _with_range(name.lower(), plain, [Guess(dtype, (LENGTH,))])]))


def _parameters(module: torch.nn.Module) -> list[str]:
    """Returns the names of the required parameters of the module's forward."""
    if isinstance(module.forward, torch.ScriptMethod):
        names = [argument.name for argument in module.forward.schema.arguments[1:] if not argument.has_default_value()]
        return [identifier(name) for name in names]
    if type(module).forward is torch.nn.Module.forward and "forward" not in vars(module):
        raise InputError("its module has no forward", "Write the spec by hand, with the key 'method'.")
    parameters = list(inspect.signature(module.forward).parameters.values())
    named = [one for one in parameters if not one.kind.name.startswith("VAR")]
    return [one.name for one in named if one.default is one.empty] or [one.name for one in named[:1]] or ["input"]


def _entry_layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [layer for layer in module.modules() if any(weight.dim() > 1 for weight in layer.parameters(False))][
        :MOST_LAYERS
    ]


def _fed_to(layer: torch.nn.Module) -> Iterator[Guess]:
    kind = str(getattr(layer, "original_name", type(layer).__name__))
    weight = next(weight for weight in layer.parameters(False) if weight.dim() > 1)
    width = weight.shape[0 if "Transpose" in kind else 1]
    if "Embedding" in kind:
        yield Guess("int64", (BATCH, LENGTH), (0, weight.shape[0] - 1))
    elif weight.dim() == 2:
        yield from (Guess("float32", shape) for shape in ((BATCH, width), (BATCH, LENGTH, width)))
    elif weight.dim() == 3:
        yield from (Guess("float32", shape) for shape in ((BATCH, width, LENGTH), (BATCH, LENGTH, width)))
    else:
        frames = (LENGTH,) * (weight.dim() - 4)
        yield from (Guess("float32", (BATCH, width, *frames, size, size)) for size in IMAGE_SIZES)


def _by_name(name: str) -> Iterator[Guess]:
    if "mask" in name:
        guess = Guess("bool", (BATCH, LENGTH), mask="padding" if "pad" in name else "attention")
        yield from (replace(guess, dtype="int64"), guess) if "attention" in name else (guess,)
    elif re.fullmatch(r"t|time|sigma|gain|\w*scale", name):
        yield Guess("float32", (BATCH,))


def _with_range(name: str, guess: Guess, inputs: Iterable[Guess]) -> Guess:
    """Gives a range to an input whose name says that it holds lengths or factors, which noise would make negative."""
    axes = {axis for other in inputs for axis in other.shape if isinstance(axis, str) and axis != BATCH}
    if re.search(r"(^|_)len(gth)?s?$", name) and guess.dtype.startswith("int") and len(axes) == 1:
        return replace(guess, range=(1, axes.pop()))
    if re.search(r"(^|_)(scales?|speed|temperature)$", name) and guess.dtype.startswith("float"):
        return replace(guess, range=(0.5, 1))
    return guess


def _declared(name: str, value: onnx.ValueInfoProto, graph: onnx.GraphProto) -> Guess:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    shape: list[int | str] = []
    for index, axis in enumerate(tensor.shape.dim):
        label = identifier(axis.dim_param or f"{name}_axis{index}").lower()
        usual = next((size for word, size in USUAL_SIZES.items() if word in label), None)
        is_batch = "batch" in label or (index == 0 and not re.search("seq|len|time|frame", label))
        shape.append(max(axis.dim_value, 0) or usual or (BATCH if is_batch else label))
    if "mask" in name and len(shape) == 2:
        return Guess(dtype.name, tuple(shape), mask="padding" if "pad" in name else "attention")
    tables = {weight.name: weight.dims[0] for weight in graph.initializer if len(weight.dims) == 2}
    lookups = (node.input for node in graph.node if node.op_type == "Gather")
    rows = [tables[table] for table, indices in lookups if indices == value.name and table in tables]
    return Guess(dtype.name, tuple(shape), (0, min(rows) - 1) if rows else None)
