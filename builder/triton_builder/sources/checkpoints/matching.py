"""Loads weights strictly: every weight of the module comes from the checkpoint, and no key beside them is left over."""

import collections
import difflib
import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from triton_builder.core.errors import InputError, abridge
from triton_builder.sources.checkpoints.contents import EXTRA_STATE, Checkpoint
from triton_builder.sources.checkpoints.keys import (
    EMA_COUNTERS,
    EMA_WORD,
    ema_prefixes,
    is_training_state,
    plain,
    renamed,
)
from triton_builder.sources.checkpoints.selection import Selection, select
from triton_builder.sources.checkpoints.torch_file import OPT_IN
from triton_builder.spec.sources import SourceSpec

MOST_LISTED = 8
FIX = (
    "The factory must build the module that was saved, with the same args. Otherwise the source has 'prefix', "
    "'rename', 'load_into', 'allow_missing' and 'allow_unexpected'; triton-builder inspect --keys lists the keys."
)


@dataclass(frozen=True)
class Loaded:
    prefix: str
    weights: Literal["ema", "regular"]
    notes: list[str]


def load_strictly(module: torch.nn.Module, checkpoint: Checkpoint, source: SourceSpec) -> Loaded:
    wanted = module.state_dict(keep_vars=True)
    if any(isinstance(tensor, torch.Tensor) and tensor.is_meta for tensor in wanted.values()):
        raise InputError("the module is on the meta device, where it cannot take weights", "Build it on the CPU.")
    names = renamed(checkpoint.tensors, source.rename)
    selection = select(names, wanted, source.weights, source.prefix)
    chosen, base = selection.chosen, selection.base
    found = (base.keys if base else {}) | chosen.keys
    spare = _spare_keys(names, selection)
    misshapen = dict(_misfits(wanted, {key: checkpoint.tensors[names[name]] for key, name in found.items()}))
    # The spare keys go in too: the module's own hooks may know them as old names.
    offered = {key: name for key, name in spare.items() if key not in wanted} | found
    offered = {key: names[name] for key, name in offered.items() if key not in misshapen}
    values = checkpoint.read(list(offered.values()))
    state = {key: values[name] for key, name in offered.items()}
    report = module.load_state_dict(state, strict=False)
    tied = _tied_keys(wanted)
    covered = {key for keys in tied if not state.keys().isdisjoint(keys) for key in keys}
    missing = [key for key in report.missing_keys if key not in misshapen and key not in covered]
    kept = _matching(missing, source.allow_missing)
    missing = [key for key in missing if key not in kept]
    unexpected = [*report.unexpected_keys, *(spare[key] for key in spare if key in wanted)]
    unexpected = [key for key in unexpected if not _matching([key], source.allow_unexpected)]
    faults = {
        "missing from the checkpoint": _with_nearest(
            missing, unexpected or [key for key in names if key not in found.values()]
        ),
        "unknown to the module": _with_nearest(unexpected, missing),
        "of another shape or kind": list(misshapen.values()),
        "tied in the module, different in the checkpoint": _reconcile(tied, wanted, state, chosen.keys),
    }
    if lines := [f"\n  {fault}: {abridge(keys, MOST_LISTED)}" for fault, keys in faults.items() if keys]:
        under = f" under {chosen}" if chosen.prefix else ""
        hidden = missing and checkpoint.not_run
        objects = f"\n  not loaded, since that would run code: {abridge(checkpoint.not_run)}" if hidden else ""
        message = f"its weights{under} do not match the module{''.join(lines)}{objects}"
        raise InputError(message, f"{FIX} {OPT_IN}" if hidden else FIX)
    notes = _notes(module, names, selection, source, tied)
    if kept:
        notes.append(f"Not in the checkpoint, so left as the factory made them: {abridge(kept, 4)}.")
    return Loaded(chosen.prefix, "ema" if chosen.is_ema else "regular", notes)


def _spare_keys(names: Collection[str], selection: Selection) -> dict[str, str]:
    """Returns the unmatched keys under the prefixes in use, by the name that each would have in the module."""
    copies = [copy for copy in (selection.base, selection.chosen) if copy]
    taken = {name for copy in (*copies, *selection.others) for name in copy.keys.values()}
    spare = {}
    for copy in copies:
        inner = tuple(other.prefix for other in selection.others if len(other.prefix) > len(copy.prefix))
        for name in names:
            if name.startswith(copy.prefix) and not name.startswith(inner) and name not in taken:
                rest = name.removeprefix(copy.prefix)
                counts = rest in EMA_COUNTERS and (copy.is_ema or bool(EMA_WORD.search(copy.prefix)))
                if not (counts or is_training_state(name) or rest.endswith(EXTRA_STATE)):
                    spare[plain(rest)] = name
    return spare


def _misfits(wanted: Mapping[str, Any], stored: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
    for key, entry in stored.items():
        tensor = wanted[key]
        if key.endswith(EXTRA_STATE) or torch.nn.parameter.is_lazy(tensor):
            continue
        if entry.shape != tuple(tensor.shape):
            yield key, f"{key} is {list(entry.shape)}, not {list(tensor.shape)}"
        elif isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and "float" not in entry.dtype:
            yield key, f"{key} is {entry.dtype}, not a float"  # quantized, and meaningless without its scale


def _matching(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Returns the keys that match a pattern. A pattern that names a sub-module covers all its keys."""
    forms = [form for pattern in patterns for form in (pattern, f"{pattern}.*")]
    return [key for key in keys if any(fnmatch.fnmatchcase(key, form) for form in forms)]


def _with_nearest(keys: Sequence[str], candidates: Sequence[str]) -> list[str]:
    def described(key: str) -> str:
        nearest = difflib.get_close_matches(key, candidates, n=1)
        return f"{key} (nearest: {nearest[0]})" if nearest else key

    return [*map(described, keys[:MOST_LISTED]), *keys[MOST_LISTED:]]


def _tied_keys(state: Mapping[str, object]) -> list[list[str]]:
    by_memory = collections.defaultdict(list)
    for key, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor) and tensor.numel():
            by_memory[tensor.data_ptr(), tensor.shape, tensor.stride()].append(key)
    return [keys for keys in by_memory.values() if len(keys) > 1]


def _reconcile(
    tied: Sequence[list[str]], wanted: Mapping[str, Any], state: Mapping[str, Any], chosen: Collection[str]
) -> list[str]:
    """Loads each tied weight from the chosen copy, and returns those that conflict.

    An EMA has a tied weight under one name, and the regular one must not overwrite it under another.
    """
    conflicts = []
    for keys in tied:
        given = [key for key in keys if key in state]
        if preferred := [key for key in given if key in chosen] or given:
            wanted[preferred[0]].data.copy_(state[preferred[0]])
            if not all(torch.equal(state[preferred[0]], state[key]) for key in preferred[1:]):
                conflicts.append(" and ".join(preferred))
    return conflicts


def _notes(
    module: torch.nn.Module, names: Collection[str], selection: Selection, source: SourceSpec, tied: Sequence[list[str]]
) -> list[str]:
    chosen, notes = selection.chosen, []
    unasked = source.weights is None and source.prefix is None
    if chosen.is_ema:
        if unasked:
            has_regular = any(not copy.is_ema for copy in selection.others)
            other = " Set weights: regular for the others." if has_regular else ""
            notes.append(f"Took the checkpoint's EMA weights, under {chosen}.{other}")
        averaged = {*chosen.keys, *(key for keys in tied if not chosen.keys.keys().isdisjoint(keys) for key in keys)}
        if selection.base and (rest := [key for key, _ in module.named_parameters() if key not in averaged]):
            notes.append(f"These parameters have no EMA, so they are the regular ones: {abridge(rest, 4)}.")
    elif unasked and not any(copy.is_ema for copy in selection.others) and (found := ema_prefixes(names)):
        notes.append(f"Took the regular weights: the EMA under '{found[0]}' has other keys than the module.")
    inside = tuple(copy.prefix for copy in (chosen, *selection.others))
    outside = [name for name in names if not (name.startswith(inside) or is_training_state(name))]
    if source.prefix is None and (outside := [name for name in outside if name.endswith(("weight", "bias"))]):
        notes.append(f"Took the weights under {chosen}, and left the checkpoint's others: {abridge(outside, 3)}.")
    return notes
