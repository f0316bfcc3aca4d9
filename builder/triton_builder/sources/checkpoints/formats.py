"""Chooses a checkpoint's reader, by content: suffixes such as .bin and .ckpt promise nothing."""

import collections
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triton_builder.core.errors import InputError, abridge, at
from triton_builder.sources.checkpoints import safetensors_file, torch_file
from triton_builder.sources.checkpoints.contents import COPY_AGAIN, Checkpoint
from triton_builder.sources.checkpoints.layouts import INDEX, METADATA, read_index
from triton_builder.system.storage.located import Located


def open_checkpoint(located: Located, *, allow_pickle: bool = False) -> Checkpoint:
    if located.main == METADATA:
        from triton_builder.sources.checkpoints import distributed  # slow to import

        return distributed.read(located, allow_pickle=allow_pickle)
    if located.is_onnx:
        from triton_builder.sources.checkpoints import onnx_file

        return onnx_file.read(located.path)
    if located.main.endswith(INDEX):
        return _sharded(located, allow_pickle=allow_pickle)
    return _single(located.path, located.main, allow_pickle=allow_pickle)


def is_program(located: Located) -> bool:
    """Whether it holds a model's code too, and so needs no factory."""
    return located.is_onnx or torch_file.is_torchscript(located.path)


def _single(path: Path, name: str, *, allow_pickle: bool) -> Checkpoint:
    with path.open("rb") as file:
        head = file.read(9)
    if head[8:] == b"{":
        return safetensors_file.read(path)
    if head.startswith(b"PK") and not zipfile.is_zipfile(path):
        raise InputError("it is cut short: the end of its archive is missing", COPY_AGAIN)
    if head.startswith((b"PK", b"\x80")):
        return torch_file.read(path, allow_pickle=allow_pickle)
    if len(head) < 9:
        raise InputError(f"it is cut short: {name} has {len(head)} bytes", COPY_AGAIN)
    what = (
        "a web page, not a checkpoint" if head.lstrip().startswith(b"<") else "neither safetensors nor from torch.save"
    )
    raise InputError(f"it is {what}", COPY_AGAIN)


def _sharded(located: Located, *, allow_pickle: bool) -> Checkpoint:
    shard_of, shards = read_index(located.origin, located.path), {}
    for name in sorted(set(shard_of.values())):
        with at(name):
            shards[name] = _single(located.files[name], name, allow_pickle=allow_pickle)
    if lost := [key for key, name in shard_of.items() if key not in shards[name].tensors]:
        raise InputError(
            f"{shard_of[lost[0]]} lacks what the index lists for it: {abridge(lost)}",
            "The shards and the index may come from different saves. Copy the whole folder again.",
        )

    def read(keys: Sequence[str]) -> dict[str, Any]:
        wanted = collections.defaultdict(list)
        for key in keys:
            wanted[shard_of[key]].append(key)
        return {key: value for name, some in wanted.items() for key, value in shards[name].read(some).items()}

    layouts = " and ".join(sorted({shard.layout for shard in shards.values()}))
    tensors = {key: shards[name].tensors[key] for key, name in shard_of.items()}
    return Checkpoint(f"{layouts}, sharded", tensors, read)
