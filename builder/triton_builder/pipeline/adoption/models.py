"""Drafts one hand-written model: its source, its tensors and its sizes."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.contract import BATCH
from triton_builder.core.errors import InputError
from triton_builder.pipeline.adoption.settings import settings_of
from triton_builder.serving.hand_written.described import FORMATS, LENGTH, contract_of
from triton_builder.serving.hand_written.folder import CONFIG, ONNX, PYTHON, TORCHSCRIPT, ModelFolder, models_named_in
from triton_builder.serving.hand_written.guessing import TEXTS
from triton_builder.sources.base import relative_to_spec
from triton_builder.sources.drafting.draft import Block, Draft, Noted
from triton_builder.sources.fetcher import Fetcher

GUESSED_LENGTHS = {"min": 1, "opt": 32, "max": 256}
NOTE_ON_SIZES = (
    "A config does not say how long an axis may be, so each dim other than 'batch' is a guess. Other sizes will be "
    "refused: make it what your clients send."
)


def add_model(draft: Draft, folder: ModelFolder, others: Sequence[str], spec_folder: Path, fetcher: Fetcher) -> None:
    _require_supported(folder)
    name, config, version = folder.name, folder.config, folder.served_versions[-1]
    file = folder.model_file(version)
    file = file / "model.onnx" if file.is_dir() else file
    if folder.platform == PYTHON:
        model, dims = _python_model(folder, file, others, spec_folder)
    else:
        model, dims = _exported_model(folder, file, fetcher)
    if config.max_batch_size:
        dims[BATCH] = {"min": 1, "opt": min(config.max_batch_size, 2), "max": config.max_batch_size}
    model |= {"dims": dims} if dims else {}
    model |= {"version": version} if version != 1 else {}
    model |= settings_of(folder, spec_folder)
    if folder.platform != PYTHON:
        draft.sources[name] = Block(checkpoint=relative_to_spec(spec_folder, str(file)))
    draft.models[name] = model
    if len(folder.served_versions) > 1:
        draft.notes.append(f"{name} serves several versions, and the spec rebuilds only the newest, {version}.")
    if folder.platform == PYTHON and (beside := _files_beside_the_config(folder)):
        draft.notes.append(f"A build takes only {name}'s version folder. If its code reads {beside[0]}, move it there.")
    if dims.keys() - {BATCH} and NOTE_ON_SIZES not in draft.notes:
        draft.notes.append(NOTE_ON_SIZES)


def _files_beside_the_config(folder: ModelFolder) -> list[str]:
    named = {CONFIG, "warmup", *(output.label_filename for output in folder.config.output)}
    return sorted(path.name for path in folder.path.iterdir() if path.name not in named and not path.name.isdecimal())


def _require_supported(folder: ModelFolder) -> None:
    config = folder.config
    if folder.platform not in (ONNX, TORCHSCRIPT, PYTHON):
        raise InputError(f"a model of the kind '{folder.platform}' cannot be read back; name its source in the spec")
    if not folder.served_versions or not folder.model_file(folder.served_versions[-1]).exists():
        raise InputError("its model's file is missing")
    if config.sequence_batching.control_input or config.batch_input or config.batch_output:
        raise InputError("it has inputs that Triton computes, which a spec cannot declare")
    for tensor in (*config.input, *config.output):
        if not re.fullmatch(r"[A-Za-z_]\w{0,127}", tensor.name, re.ASCII):
            raise InputError(f"a spec cannot keep the tensor's name '{tensor.name}'")
        if tensor.reshape.shape:
            raise InputError(f"a spec cannot keep the reshape of '{tensor.name}'")
    for tensor in [tensor for tensor in config.input if tensor.optional]:
        raise InputError(f"its input '{tensor.name}' is optional; write this model's entry with a 'default'")


def _shapes(folder: ModelFolder, side: str) -> dict[str, tuple[str, list[int | str]]]:
    """Returns each tensor's dtype and shape as the model sees it, with its states."""
    config = pb.ModelConfig()
    config.CopyFrom(folder.config)
    for state in config.sequence_batching.state:
        config.input.add(name=state.input_name, data_type=state.data_type, dims=state.dims)
        config.output.add(name=state.output_name, data_type=state.data_type, dims=state.dims)
    flat = {entry.name for entry in getattr(config, side) if entry.HasField("reshape")}
    tensors = getattr(contract_of(folder.name, config), f"{side}s")
    return {one.name: (one.dtype, [BATCH] if one.name in flat else list(one.shape)) for one in tensors}


def _python_model(folder: ModelFolder, file: Path, others: Sequence[str], spec_folder: Path) -> tuple[Block, Block]:
    inputs, outputs = _shapes(folder, "input"), _shapes(folder, "output")
    code = file.parent if file.name == "model.py" else file
    model = Block(format="python", code=relative_to_spec(spec_folder, str(code)))
    if calls := models_named_in(file.parent, others):
        model["calls"] = calls
    model["inputs"] = Block(
        {
            name: {"dtype": dtype, "shape": shape} | ({"values": list(TEXTS[:2])} if dtype == "string" else {})
            for name, (dtype, shape) in inputs.items()
        }
    )
    model["outputs"] = Block(
        {name: {"dtype": dtype, "shape": _open(name, shape)} for name, (dtype, shape) in outputs.items()}
    )
    axes = {axis for _, shape in inputs.values() for axis in shape}
    sizes = {BATCH: {"min": 1, "opt": 2, "max": 8}, LENGTH: GUESSED_LENGTHS}
    return model, Block({dim: dict(sizes[dim]) for dim in sizes if dim in axes})


def _open(name: str, shape: list[int | str]) -> list[int | str]:
    """An output's axis need not follow an input's."""
    return [f"{name}_axis{index}" if axis == LENGTH else axis for index, axis in enumerate(shape)]


def _exported_model(folder: ModelFolder, file: Path, fetcher: Fetcher) -> tuple[Block, Block]:
    # These import torch.
    from triton_builder.serving.backends.torchscript import argument_order, positions
    from triton_builder.sources.drafting import from_module, guesses
    from triton_builder.sources.eager.modules import ready
    from triton_builder.sources.exported.model import load_program

    module: Any = ready(load_program(fetcher.locate(str(file))))
    inputs, outputs = _shapes(folder, "input"), list(_shapes(folder, "output"))
    choices = {name: guesses.within(name, module, dtype, shape) for name, (dtype, shape) in inputs.items()}
    selected: dict[str, Any] = {name: name for name in outputs}
    if folder.platform == ONNX:
        order = [name for name in module.inputs if name in inputs]
        if len(order) != len(inputs):
            raise InputError("its config and its graph have different inputs")
    else:
        selected = dict(positions(outputs))
        (argument, *_) = module.forward.schema.arguments[1:]
        order = argument_order(list(inputs), module) or []
        if not order:  # it takes one dict
            order = list(inputs)
            choices = {
                name: [dataclasses.replace(one, argument=f"{argument.name}.{name}") for one in each]
                for name, each in choices.items()
            }
    found = from_module.running_inputs(module, {name: choices[name] for name in order}, from_module.USUAL_LENGTHS)
    if found is None:
        raise InputError("it runs on no input that was tried; draft it alone, with init and its file")
    chosen, dims, _ = found
    form = Noted(FORMATS[folder.platform], "tensorrt makes it a plan; clients send the same tensors")
    fields = Block({name: from_module.fields_of(guess) for name, guess in chosen.items()})
    return Block(source=folder.name, format=form, inputs=fields, outputs=selected), dims
