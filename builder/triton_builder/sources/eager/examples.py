"""Makes a model's example inputs from random numbers, the user's function, or the user's files."""

import inspect
import zlib
from collections.abc import Mapping

import numpy as np

from triton_builder.core.axes import Axis
from triton_builder.core.cases import Array, Arrays, as_bytes
from triton_builder.core.contract import BATCH, Dim, Sizes, describe, sizes_for
from triton_builder.core.errors import InputError, at, suggest
from triton_builder.sources.eager.modules import find_callable, seed_generators
from triton_builder.sources.eager.state import as_served
from triton_builder.sources.eager.tensor_files import as_declared, read_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Input
from triton_builder.system.large_arrays import pieces, stored_copy

FADES = 16  # a long sequence has many draws, and its values must not fade to nothing
FIRST_STRING_DRAW = 2  # each draw from here on starts with the next of a string's `values`


class Examples:
    """Makes random values for every input that is not linked. Subclasses supply real values for some or all."""

    def __init__(self, project: Project, name: str) -> None:
        self._seed = project.spec.seed
        self._model = project.spec.models[name]
        self._state = {carried.input: carried for carried in project.state(name)}
        self._declared = {tensor: declared for tensor, declared in self._model.inputs.items() if not declared.link}

    def stored_sizes(self) -> list[Sizes]:
        return []

    def nearest(self, sizes: Sizes) -> Sizes:
        """Returns the closest sizes at which there is an example."""
        return sizes

    def make(self, sizes: Sizes, draw: int) -> Arrays:
        real, arrays = self._real(sizes, draw), {}
        for name, declared in self._declared.items():
            array = real[name] if name in real else synthetic(name, declared, sizes, self._seed, draw)
            axis = self._model.batch_axis.get(name)
            array = np.moveaxis(array, axis, 0) if axis else array
            arrays[name] = stored_copy(as_served(array, self._state[name]) if name in self._state else array)
        return arrays

    def _real(self, sizes: Sizes, draw: int) -> Arrays:
        return {}

    def _converted(self, tensors: object) -> Arrays:
        if not isinstance(tensors, Mapping):
            raise InputError(f"expected a mapping from input names to tensors, got a {type(tensors).__name__}")
        arrays = {}
        for name, value in tensors.items():
            if name not in self._declared:
                raise InputError(f"'{name}' is not an input with a shape; {suggest(str(name), self._declared)}")
            arrays[name] = as_declared(name, value, self._declared[name].served_dtype)
        return arrays

    def _require_shapes(self, arrays: Arrays, sizes: Sizes) -> None:
        for name, array in arrays.items():
            if list(array.shape) != (shape := self._declared[name].shape_at(sizes)):
                raise InputError(f"'{name}' has the shape {list(array.shape)}, not {shape} as at {describe(sizes)}")


class FromFunction(Examples):
    def __init__(self, project: Project, name: str, function: str) -> None:
        super().__init__(project, name)
        self._name = function
        with at("examples"):
            self._function = find_callable(project.folder, function)

    def _real(self, sizes: Sizes, draw: int) -> Arrays:
        seed_generators(zlib.crc32(repr([self._seed, draw, sorted(sizes.items())]).encode()))
        with at(self._name), reported_as(InputError, f"it fails at {describe(sizes)}"):
            parameters = inspect.signature(self._function).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            arrays = self._converted(
                self._function(**{dim: n for dim, n in sizes.items() if takes_all or dim in parameters})
            )
            self._require_shapes(arrays, sizes)
        return arrays


class FromFiles(Examples):
    """Reads one example from each file. Its rows make a batch of any size; other dims have only the files' sizes."""

    def __init__(self, project: Project, name: str, files: list[str]) -> None:
        super().__init__(project, name)
        dims = project.dims(name)
        self._examples: list[tuple[Sizes, Arrays]] = []
        for file in files:
            with at(file), reported_as(InputError, "it cannot be read"):
                arrays = self._converted(read_tensors(project.path(file)))
                self._examples.append((self._sizes_of(arrays, dims), arrays))
        if len({frozenset(arrays) for _, arrays in self._examples}) > 1:
            raise InputError("examples: every file must hold the same inputs")
        for dim in self._examples[0][0].keys() - {BATCH}:
            if missing := {dims[dim].min, dims[dim].max} - {sizes[dim] for sizes, _ in self._examples}:
                raise InputError(
                    f"examples: no file has {dim}={min(missing)}, so that end of the dim could not be checked",
                    "Add such a file, narrow the dim, or make the examples with a function.",
                )

    def _sizes_of(self, arrays: Arrays, dims: Mapping[str, Dim]) -> Sizes:
        lengths: list[tuple[Axis, int]] = []
        for name, array in arrays.items():
            if array.ndim != len(shape := self._declared[name].shape or ()):
                raise InputError(f"'{name}' has the shape {list(array.shape)}, but is declared as {shape}")
            lengths += zip(shape, array.shape, strict=True)
        self._require_shapes(arrays, sizes := sizes_for(lengths, dims))
        if outside := [dim for dim, size in sizes.items() if not (size if dim == BATCH else size in dims[dim].sizes)]:
            raise InputError(f"{outside[0]}={sizes[outside[0]]} is not among the sizes of that dim")
        return sizes

    def _closest(self, wanted: Sizes) -> list[tuple[Sizes, Arrays]]:
        def distance(sizes: Sizes) -> int:
            return sum(abs(size - wanted[dim]) for dim, size in sizes.items() if dim != BATCH)

        best = min((sizes for sizes, _ in self._examples), key=distance)
        return [example for example in self._examples if example[0] | {BATCH: 0} == best | {BATCH: 0}]

    def stored_sizes(self) -> list[Sizes]:
        return [{dim: size for dim, size in sizes.items() if dim != BATCH} for sizes, _ in self._examples]

    def nearest(self, sizes: Sizes) -> Sizes:
        return sizes | {dim: size for dim, size in self._closest(sizes)[0][0].items() if dim != BATCH}

    def _real(self, sizes: Sizes, draw: int) -> Arrays:
        alike = self._closest(sizes)
        stored, arrays = alike[sizes.get(BATCH, 0) % len(alike)]
        made = {}
        for name, array in arrays.items():
            # Repeated rows and other draws differ a little, or mixed rows and baked values would go unseen.
            fade = np.asarray(0.9 ** (draw % FADES))
            if BATCH in (shape := self._declared[name].shape or []):
                rows, axis = np.arange(sizes[BATCH]), shape.index(BATCH)
                array = array.take(rows % stored[BATCH], axis)
                repeats = rows // stored[BATCH]
                fade = fade * (1 - repeats / (2 * len(rows))).reshape(-1, *[1] * (array.ndim - axis - 1))
            made[name] = np.asarray(array * fade, array.dtype) if array.dtype.kind == "f" else array
        return made


def examples_for(project: Project, name: str) -> Examples:
    model = project.spec.models[name]
    if model.example_function:
        return FromFunction(project, name, model.example_function)
    return FromFiles(project, name, model.example_files) if model.example_files else Examples(project, name)


def synthetic(name: str, declared: Input, sizes: Sizes, seed: int, draw: int) -> Array:
    if declared.mask:
        return _mask(declared, sizes, seed, draw)
    if declared.dtype == "string":
        return _strings(name, declared, sizes, draw)
    return _random(declared, sizes, [seed, draw, zlib.crc32(name.encode())])


def _strings(name: str, declared: Input, sizes: Sizes, draw: int) -> Array:
    """Fills an array with the input's `values` in turn, not at random, so that a batch's rows differ."""
    if not declared.values:
        raise InputError(f"'{name}' is a string, and neither 'values' nor 'examples' supplies it")
    shape = declared.shape_at(sizes)
    return np.resize(np.roll(as_bytes(declared.values), draw + sum(shape)), shape)


def _mask(declared: Input, sizes: Sizes, seed: int, draw: int) -> Array:
    """Makes a random sequence mask. No sequence is all padding, and masks of one shape are equal in every model."""
    *rows, length = shape = declared.shape_at(sizes)
    generator = np.random.default_rng([seed, draw, *shape])
    # Models skip the mask when nothing is padded, so that must come up too, though never in what is exported.
    unpadded = generator.random() < 0.25 and draw == 0
    lengths = generator.integers(length if unpadded else min(1, length), length, [*rows, 1], endpoint=True)
    return np.asarray((np.arange(length) < lengths) == (declared.mask == "attention"), declared.served_dtype)


def _random(declared: Input, sizes: Sizes, seed: list[int]) -> Array:
    shape, dtype = declared.shape_at(sizes), np.dtype(declared.served_dtype)
    generator, bounds = np.random.default_rng([*seed, *shape]), declared.range_at(sizes)
    if bounds and bounds[0] > bounds[1]:
        raise InputError(f"the range {list(declared.range or ())} is empty at {describe(sizes)}")
    array, (low, high) = np.empty(shape, dtype), bounds or (0, 1)
    for (piece,) in pieces(array):  # the generator gives 64 bits for each element
        if dtype.kind != "f":
            piece[:] = generator.integers(int(low), int(high), piece.size, endpoint=True)
        elif bounds:
            piece[:] = generator.uniform(low, high, piece.size)
        else:
            piece[:] = generator.standard_normal(piece.size, np.float32)
    return array
