"""Reads the files of torch.save and torch.jit.save: state dicts at any depth, and whole modules."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from triton_builder.core.errors import InputError
from triton_builder.sources.checkpoints.contents import COPY_AGAIN, EXTRA_STATE, Checkpoint, Stored
from triton_builder.sources.checkpoints.keys import is_training_state
from triton_builder.sources.checkpoints.safe_pickle import StandIn, restricted

OPT_IN = "If you trust the file, set allow_pickle: true on its source."
SHARDS = ("DTensor", "ShardedTensor")
MOST_LEVELS = 64
MOST_VALUES = 2_000_000  # a small pickle can refer to one dict any number of times


def is_torchscript(path: Path) -> bool:
    return "constants.pkl" in _records(path)


def _records(path: Path) -> set[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return set()


def read(path: Path, *, allow_pickle: bool) -> Checkpoint:
    if zipfile.is_zipfile(path) and "data.pkl" not in _records(path):
        raise InputError(
            "it is an archive, but not from torch.save or torch.jit.save",
            "A .pt2 file from torch.export is not supported: name the model's factory and its state dict.",
        )
    not_run: list[str] = []
    unpickling, scripted = restricted(not_run), is_torchscript(path)
    try:
        if scripted:  # torch.load would hand it to torch.jit.load, which runs its __setstate__ methods
            content = torch.serialization._load(torch._C.PyTorchFileReader(str(path)), "cpu", unpickling)
        else:
            # Mapped, so that only the tensors which are used are ever read.
            module, mapped = pickle if allow_pickle else unpickling, zipfile.is_zipfile(path)
            content = torch.load(path, map_location="cpu", pickle_module=module, weights_only=False, mmap=mapped)
    except (ImportError, AttributeError) as error:
        raise InputError(f"its pickle cannot be loaded: {error}", "Remove allow_pickle, or install that.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"it is cut short or damaged ({type(error).__name__})", COPY_AGAIN) from error
    values = _flatten(content)
    _refuse_shards(values)
    values = {
        key: value for key, value in values.items() if not isinstance(value, StandIn) or key.endswith(EXTRA_STATE)
    }

    def pick(keys: Sequence[str]) -> dict[str, Any]:
        return {key: require_plain(key, values[key]) for key in keys}

    lightning = isinstance(content, Mapping) and "pytorch-lightning_version" in content
    layout = "TorchScript" if scripted else "Lightning" if lightning else "torch.save"
    stored = {key: Stored.of(value) for key, value in values.items()}
    return Checkpoint(layout, stored, pick, [] if scripted else not_run)


def require_plain(key: str, value: object) -> object:
    if found := [leaf for leaf in tree_leaves(value) if isinstance(leaf, StandIn)]:
        raise InputError(f"loading '{key}' would run code ({found[0].name})", OPT_IN)
    return value


def _flatten(content: object) -> dict[str, Any]:
    values: dict[str, Any] = {}
    waiting: list[tuple[tuple[str, ...], object]] = [((), content)]
    for _ in range(MOST_VALUES):
        if not waiting:
            return values
        path, value = waiting.pop()
        children = (
            [] if len(path) == MOST_LEVELS or (path[-1:] and path[-1].endswith(EXTRA_STATE)) else list(_children(value))
        )
        waiting += [((*path, str(key)), child) for key, child in reversed(children)]
        key = ".".join(path)
        if not children and (isinstance(value, torch.Tensor | StandIn) or key.endswith(EXTRA_STATE)):
            if isinstance(values.get(key), torch.Tensor):
                raise InputError(
                    f"two of its nested dicts both hold '{key}'", "Save the state dict that you want alone."
                )
            values[key] = value
    raise InputError(f"it holds more than {MOST_VALUES} values")


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, torch.nn.Module):
        yield from value.state_dict().items()
    elif isinstance(value, Mapping):
        yield from dict.items(value) if isinstance(value, dict) else value.items()
    elif isinstance(value, list | tuple):
        yield from ((index, item) for index, item in enumerate(value) if not isinstance(item, int | float | str))
    elif isinstance(value, StandIn):
        yield from value.entries.items()
        state = value.state if isinstance(value.state, dict) else {}
        if value.name.startswith("__torch__"):  # a TorchScript module
            yield from state.items()
        # A whole pickled module gives its state dict without being built.
        for part in ("_parameters", "_buffers", "_modules"):
            non_persistent = state.get("_non_persistent_buffers_set")
            for key, child in _children(state.get(part)):
                if not (isinstance(non_persistent, set) and key in non_persistent):
                    yield key, child


def _refuse_shards(values: Mapping[str, object]) -> None:
    for key, value in values.items():
        kind = value.name if isinstance(value, StandIn) else type(value).__name__
        if (kind.endswith(SHARDS) or key.endswith("_flat_param")) and not is_training_state(key):
            raise InputError(
                f"it is one rank's shard: '{key}' holds only that rank's part of a tensor",
                "Save with torch.distributed.checkpoint.save, or gather the weights first (full_state_dict=True).",
            )
