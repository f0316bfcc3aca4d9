"""Finds the user's functions and sub-modules by name."""

import importlib
import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from triton_builder.core.errors import InputError, suggest
from triton_builder.sources.eager.user_code import import_file, reported_as
from triton_builder.spec.sources import file_of


def seed_generators(seed: int) -> None:
    """Seeds the random number generators that the user's code is likely to use."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def ready(module: torch.nn.Module) -> torch.nn.Module:
    module.eval()
    for parameter in module.parameters():
        parameter.requires_grad = False
    return module


def select_module(root: torch.nn.Module, path: str | None) -> torch.nn.Module:
    """Returns the sub-module at an attribute path such as `model.encoder` or `encoder_jit()`."""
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


def find_callable(folder: Path, function: str) -> Any:
    location, _, path = function.rpartition(":")
    file = Path(os.path.abspath(folder / os.path.expanduser(location)))
    if file_of(function) and not file.is_file():
        raise InputError(f"{location} does not exist", f"Paths are relative to {folder}.")
    with reported_as(InputError, f"importing {location} failed"):
        found: Any = import_file(file) if file_of(function) else importlib.import_module(location)
    for name in path.split("."):
        found = attribute(found, name)
    return found


def call_factory(folder: Path, function: str, args: Mapping[str, Any], seed: int) -> torch.nn.Module:
    factory = find_callable(folder, function)
    seed_generators(seed)  # after the import, which may draw numbers the first time only
    with reported_as(InputError, f"{function} failed"):
        module = factory(**args)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{function} returned a {type(module).__name__}, not a torch.nn.Module")
    return module
