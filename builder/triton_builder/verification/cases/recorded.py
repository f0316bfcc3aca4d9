"""Turns a folder of recorded requests into cases."""

from collections.abc import Iterator
from pathlib import Path

from triton_builder.core.axes import shape_at
from triton_builder.core.cases import RECORDED, Array, Arrays, Case
from triton_builder.core.contract import BATCH, Contract, Sizes, Tensor, corners, sizes_for
from triton_builder.core.errors import InputError, abridge, suggest
from triton_builder.sources.eager.tensor_files import SUFFIXES, as_declared, read_tensors
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.reference import ModelReference
from triton_builder.system.files import files_under
from triton_builder.system.large_arrays import has_nan, stored_copy

MOST_REQUESTS = 1000
MOST_ERRORS = 20


def request_cases(reference: ModelReference, contract: Contract) -> tuple[list[Case], list[str]]:
    """Returns a case for each recorded request, and notes on the files that gave none."""
    files, others = {}, []
    for name, file in _files(reference):
        if file.suffix.lower() in SUFFIXES:
            files[name] = file
        else:
            others.append(name)
    if reference.model.request_folders and not 0 < len(files) <= MOST_REQUESTS:
        raise InputError(
            f"examples: found {len(files)} requests in {', '.join(reference.model.request_folders)}",
            f"Give it 1 to {MOST_REQUESTS} files, each one request: {', '.join(SUFFIXES)}.",
        )
    cases, undefined, errors = [], [], []
    for name, file in files.items():
        try:
            request = read_request(file, contract, reference.initial_state)
            inputs = {key: stored_copy(array) for key, array in request.items()}
            sizes = sizes_of(inputs, contract)
            outputs = reference.run(inputs, sizes)
        except InputError as error:
            errors.append(f"{name}: {error.message}")
            continue
        if any(map(has_nan, outputs.values())):
            undefined.append(name)
        else:
            cases.append(Case(sizes, inputs, outputs, RECORDED + name))
    if errors:
        raise InputError(
            "\n  ".join([f"{len(errors)} of {len(files)} recorded requests do not fit", *errors[:MOST_ERRORS]]),
            "Each must hold all of the model's inputs, at sizes within the dims. Correct them or take them out.",
        )
    notes = [f"Recorded requests checked: {len(cases)}."] if files else []
    if others:
        notes.append(f"Not checked, since they are not {' or '.join(SUFFIXES)}: {abridge(others)}.")
    if undefined:
        notes.append(f"Not checked, since they make PyTorch itself give NaN: {abridge(undefined)}.")
    return cases, notes


def _files(reference: ModelReference) -> Iterator[tuple[str, Path]]:
    """Yields each file that is not hidden, with a name that holds no absolute path, since the manifest lists it."""
    for folder in reference.model.request_folders:
        shown = Path(Path(folder).name if Path(folder).is_absolute() else folder)
        for name, file in files_under(reference.project.path(folder)).items():
            if not any(part.startswith(".") for part in name.split("/")):
                yield str(shown / name), file


def read_request(file: Path, contract: Contract, initial_state: Arrays) -> Arrays:
    """Reads a request. Clients do not send the state, so each counts as the first of a sequence."""
    with reported_as(InputError, "it cannot be read"):
        saved = {**read_tensors(file), **initial_state}
    names = [tensor.name for tensor in contract.inputs]
    known = {tensor.name for tensor in contract.tensors}  # a log may hold the answer too
    if strangers := [str(name) for name in saved if name not in known]:
        raise InputError(f"'{strangers[0]}' is not an input; {suggest(strangers[0], names)}")
    if missing := [name for name in names if name not in saved]:
        raise InputError(f"it lacks the input '{missing[0]}'")
    return {one.name: _unserved(as_declared(one.name, saved[one.name], one.dtype), one) for one in contract.inputs}


def _unserved(array: Array, tensor: Tensor) -> Array:
    """Drops the axis that Triton adds to a scalar, and to a tensor with one value for each row."""
    is_widened = tensor.shape in ((), (BATCH,)) and array.shape[len(tensor.shape) :] == (1,)
    return array.reshape(array.shape[:-1]) if is_widened else array


def sizes_of(inputs: Arrays, contract: Contract) -> Sizes:
    shapes = {tensor: list(inputs[tensor.name].shape) for tensor in contract.inputs}
    lengths = (pair for tensor, shape in shapes.items() for pair in zip(tensor.shape, shape, strict=False))
    sizes = sizes_for(lengths, contract.dims)
    for tensor, shape in shapes.items():
        wanted = shape_at(tensor.shape, sizes) if len(shape) == len(tensor.shape) else list(tensor.shape)
        if shape != wanted:
            raise InputError(f"'{tensor.name}' has the shape {shape}, not {wanted}")
    for name, dim in contract.dims.items():
        if name in sizes and sizes[name] not in dim.sizes:
            steps = f" in steps of {dim.step}" if dim.step > 1 else ""
            raise InputError(f"it has {name}={sizes[name]}, and that dim goes from {dim.min} to {dim.max}{steps}")
    # A dim that only a model upstream has does not show in a request.
    return {name: sizes.get(name, usual) for name, usual in corners(contract.dims)[1].items()}
