"""Strict loading: every weight of the module comes from the checkpoint, and nothing there is left over."""

import collections
from collections.abc import Mapping

import torch

from triton_builder.errors import InputError, abridge


def load_strictly(module: torch.nn.Module, checkpoint: Mapping[str, torch.Tensor]) -> None:
    wanted = module.state_dict(keep_vars=True)
    misshapen = {
        key: f"{key} is {list(checkpoint[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in wanted.items()
        if key in checkpoint and not torch.nn.parameter.is_lazy(tensor) and checkpoint[key].shape != tensor.shape
    }
    # Going by the module's own report honours its hooks for renamed and obsolete keys.
    fitting = {key: tensor for key, tensor in checkpoint.items() if key not in misshapen}
    report = module.load_state_dict(fitting, strict=False)
    missing = [key for key in report.missing_keys if key not in misshapen]
    conflicting = []
    for tied in _tied_keys(wanted):
        if stored := [key for key in tied if key in fitting]:
            missing = [key for key in missing if key not in tied]
            if not all(torch.equal(fitting[stored[0]], fitting[key]) for key in stored[1:]):
                conflicting.append(" and ".join(stored))
    faults = {
        "missing from the checkpoint": missing,
        "unknown to the module": report.unexpected_keys,
        "of another shape": list(misshapen.values()),
        "tied in the module, different in the checkpoint": conflicting,
    }
    if lines := [f"\n  {fault}: {abridge(keys)}" for fault, keys in faults.items() if keys]:
        raise InputError(
            f"its weights do not match the module{''.join(lines)}",
            "The factory must build the very module that was saved: the same args, and no wrapper such as DDP.",
        )


def _tied_keys(state: Mapping[str, object]) -> list[list[str]]:
    by_memory = collections.defaultdict(list)
    for key, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor) and tensor.numel():
            by_memory[tensor.data_ptr(), tensor.shape, tensor.stride()].append(key)
    return [keys for keys in by_memory.values() if len(keys) > 1]
