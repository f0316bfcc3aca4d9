"""Turns a source of the spec into a module with its weights, in eval mode."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from triton_builder.core.errors import InputError, abridge, at, needs_extra
from triton_builder.sources.checkpoints.formats import is_program, open_checkpoint
from triton_builder.sources.checkpoints.matching import Loaded, load_strictly
from triton_builder.sources.eager.modules import find_callable, ready, seed_generators, select_module
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.spec.project import Project
from triton_builder.system.processes import importing
from triton_builder.system.storage.located import Located

if TYPE_CHECKING:
    from triton_builder.sources.nemo.model import Subnets

TRAINING_FLAGS = {"batch_norm": 5, "dropout": 2, "feature_dropout": 2}  # the argument of each operator


@dataclass(frozen=True)
class LoadedSource:
    module: torch.nn.Module
    checkpoint: Loaded | None = None  # how the weights were found in it


def load_source(project: Project, name: str, device: str) -> LoadedSource:
    source, located = project.spec.sources[name], project.located.get((name, "checkpoint"))
    module, loaded = _construct(project, name, device), None
    _widen(module)  # ahead of loading, which would round fp32 weights to the module's dtype
    if located and not source.is_program:
        with at(f"sources.{name}.load_into"):
            owner = module if source.factory else module.model
            owner = select_module(cast(torch.nn.Module, owner), source.load_into)
        with at(located.origin), reported_as(InputError, "it could not be loaded"):
            loaded = load_strictly(owner, open_checkpoint(located, allow_pickle=source.allow_pickle), source)
        inside = set(owner.parameters())
        if outside := [key for key, weight in module.named_parameters() if weight not in inside]:
            loaded.notes.append(f"Outside '{source.load_into}', so as the factory made them: {abridge(outside, 4)}.")
    with reported_as(InputError, f"sources.{name}: the module cannot be moved to the {device} device"):
        return LoadedSource(ready(module.to(device)), loaded)


def _construct(project: Project, name: str, device: str) -> torch.nn.Module:
    source = project.spec.sources[name]
    if source.factory:
        with at(f"sources.{name}.factory"):
            return call_factory(project.folder, source.factory, source.args, project.spec.seed)
    if source.huggingface:
        with at(f"sources.{name}.huggingface"):
            with needs_extra("huggingface", "it"), importing():
                from triton_builder.sources.huggingface import model as huggingface
            with reported_as(InputError, "transformers could not load it"):
                located = project.located[name, "huggingface"]
                seed_generators(project.spec.seed)
                return huggingface.load(located, overwritten=bool(source.checkpoint), **source.args)
    if source.nemo:
        return load_nemo(project.located[name, "nemo"], source.args)
    return load_program(project.located[name, "checkpoint"], device)


def call_factory(folder: Path, function: str, args: Mapping[str, Any], seed: int) -> torch.nn.Module:
    factory = find_callable(folder, function)
    seed_generators(seed)  # after the import, which may draw numbers the first time only
    with reported_as(InputError, f"{function} failed"):
        module = factory(**args)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{function} returned a {type(module).__name__}, not a torch.nn.Module")
    return module


def load_nemo(located: Located, export_config: Mapping[str, Any]) -> "Subnets":
    with at(located.origin):
        with needs_extra("nemo", "it"), importing():
            from triton_builder.sources.nemo import model as nemo
        with reported_as(InputError, "NeMo could not load it"):
            return nemo.load(located, export_config)


def load_program(located: Located, device: str = "cpu") -> torch.nn.Module:
    with at(located.origin), reported_as(InputError, "it could not be loaded"):
        if located.main.endswith(".nemo"):
            raise InputError("it is a NeMo model", "Name it with the key 'nemo'.")
        if not is_program(located):
            open_checkpoint(located)  # if it is damaged, that is the news
            raise InputError(
                "it holds weights only, not a TorchScript or ONNX model",
                "Name the model's code too: 'factory' in a spec, or init FILE.py:NAME --checkpoint PATH.",
            )
        if located.is_onnx:
            from triton_builder.sources.eager.onnx_program import OnnxProgram  # other sources have no need of ONNX

            return OnnxProgram(located)
        # Straight onto the device: moving it later would leave the constants of its graph behind.
        module: torch.nn.Module = torch.jit.load(located.path, map_location=device)
        _refuse_training_mode(module)
        return module


def _refuse_training_mode(module: Any) -> None:
    """A trace holds the mode as a constant, which eval() cannot change."""
    for method in module._c._method_names():
        graph = module._c._get_method(method).inlined_graph
        for operator, flag in TRAINING_FLAGS.items():
            if any(node.inputsAt(flag).toIValue() is True for node in graph.findAllNodes(f"aten::{operator}")):
                raise InputError(f"it was traced in training mode, as its {operator} shows", "Trace it after eval().")


def _widen(module: torch.nn.Module) -> None:
    """The reference is computed in fp32, whatever the weights were stored in."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
