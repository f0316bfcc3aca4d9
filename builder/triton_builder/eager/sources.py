"""Turns a source of the spec into a module with its weights, in eval mode."""

import importlib
import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from triton_builder.checkpoints import read_checkpoint
from triton_builder.checkpoints.matching import load_strictly
from triton_builder.eager.user_code import import_file, reported_as
from triton_builder.errors import InputError, at, suggest
from triton_builder.spec.project import Project
from triton_builder.spec.schema import file_of


def load_source(project: Project, name: str, device: str) -> torch.nn.Module:
    source = project.spec.sources[name]
    with at(f"sources.{name}.factory"):
        factory = find_callable(project, source.factory)
        seed_generators(project.spec.seed)
        with reported_as(InputError, f"{source.factory} failed"):
            module = factory(**source.args)
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"{source.factory} returned a {type(module).__name__}, not a torch.nn.Module")
    _widen(module)  # ahead of loading, which would round fp32 weights to the module's dtype
    if source.checkpoint:
        with at(source.checkpoint), reported_as(InputError, "it could not be loaded"):
            load_strictly(module, read_checkpoint(project.path(source.checkpoint)))
    with reported_as(InputError, f"sources.{name}: the module cannot be moved to the {device} device"):
        return ready(module.to(device))


def seed_generators(seed: int) -> None:
    """All that the user's code is likely to draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def ready(module: torch.nn.Module) -> torch.nn.Module:
    module.eval()
    for parameter in module.parameters():
        parameter.requires_grad = False
    return module


def select_module(root: torch.nn.Module, path: str | None) -> torch.nn.Module:
    """Follow an attribute path such as `model.encoder` or `encoder_jit()`."""
    module: Any = root
    for part in path.split(".") if path else ():
        module = attribute(module, part.removesuffix("()"))
        if part.endswith("()"):
            with reported_as(InputError, f"{part} failed"):
                module = module()
    if not isinstance(module, torch.nn.Module):
        fix = f"To export a method, use the key 'method'; to export what it returns, write {path}()."
        raise InputError(
            f"'{path}' is a {type(module).__name__}, not a torch.nn.Module", fix if callable(module) else ""
        )
    return ready(module)


def attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        inherited = set(dir(torch.nn.Module())) - {"forward"}
        names = [name for name in dir(owner) if name not in inherited and not name.startswith("_")]
        label = getattr(owner, "__name__", type(owner).__name__)
        raise InputError(f"{label} has no '{name}'; {suggest(name, names)}") from None


def find_callable(project: Project, function: str) -> Any:
    location, _, path = function.rpartition(":")
    if file_of(function) and not project.path(location).is_file():
        raise InputError(f"{location} does not exist", f"Paths are relative to {project.folder}.")
    with reported_as(InputError, f"importing {location} failed"):
        if file_of(function):
            found: Any = import_file(Path(os.path.abspath(project.path(location))))
        else:
            found = importlib.import_module(location)
    for name in path.split("."):
        found = attribute(found, name)
    return found


def _widen(module: torch.nn.Module) -> None:
    """The reference is computed in fp32, whatever the weights were stored in."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
