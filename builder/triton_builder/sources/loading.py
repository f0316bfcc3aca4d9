"""Turns a source of the spec into a module with its weights, in eval mode."""

from dataclasses import dataclass

import torch

from triton_builder.core.errors import InputError, abridge, at
from triton_builder.sources.checkpoints.formats import open_checkpoint
from triton_builder.sources.checkpoints.matching import Loaded, load_strictly
from triton_builder.sources.eager.modules import ready, select_module
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.kinds import SOURCES
from triton_builder.spec.project import Project


@dataclass(frozen=True)
class LoadedSource:
    module: torch.nn.Module
    checkpoint: Loaded | None = None  # how the weights were found in it


def load_source(project: Project, name: str, device: str) -> LoadedSource:
    source, located = project.spec.sources[name], project.located.get((name, "checkpoint"))
    kind = SOURCES[source.kind]
    module, loaded = kind.load(project, name, device), None
    _widen(module)  # ahead of loading, which would round fp32 weights to the module's dtype
    if located and not source.is_program:
        with at(f"sources.{name}.load_into"):
            owner = select_module(kind.checkpoint_owner(module), source.load_into)
        with at(located.origin), reported_as(InputError, "it could not be loaded"):
            loaded = load_strictly(owner, open_checkpoint(located, allow_pickle=source.allow_pickle), source)
        inside = set(owner.parameters())
        if outside := [key for key, weight in module.named_parameters() if weight not in inside]:
            loaded.notes.append(f"Outside '{source.load_into}', so as the factory made them: {abridge(outside, 4)}.")
    with reported_as(InputError, f"sources.{name}: the module cannot be moved to the {device} device"):
        return LoadedSource(ready(module.to(device)), loaded)


def _widen(module: torch.nn.Module) -> None:
    """Casts fp16 and bf16 weights to fp32. The reference is computed in fp32, whatever the weights were stored in."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
