"""Reads a PyTorch distributed checkpoint in one process, however many ranks wrote it."""

import io
import math
import pickle
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as schema

from triton_builder.core.errors import InputError, abridge
from triton_builder.sources.checkpoints.contents import COPY_AGAIN, EXTRA_STATE, Checkpoint, Stored
from triton_builder.sources.checkpoints.safe_pickle import restricted
from triton_builder.sources.checkpoints.torch_file import require_plain
from triton_builder.system.storage.located import Located

# Plain records, all of them. StorageMeta is left out: it holds the path that was saved to, which nothing needs.
RECORDS = (
    schema.Metadata,
    schema.MetadataIndex,
    schema.TensorStorageMetadata,
    schema.BytesStorageMetadata,
    schema.ChunkStorageMetadata,
    schema.TensorProperties,
    schema._MEM_FORMAT_ENCODING,
    filesystem._StorageInfo,
)


class _Reader(dcp.FileSystemReader):
    """A reader that is given its metadata, since torch's own would unpickle it with no restriction."""

    def __init__(self, metadata: schema.Metadata) -> None:
        super().__init__("/")
        self._metadata = metadata

    def read_metadata(self, *arguments: Any, **keywords: Any) -> schema.Metadata:
        return self._metadata


def read(located: Located, *, allow_pickle: bool) -> Checkpoint:
    try:
        with located.path.open("rb") as file:
            metadata = restricted([], {f"{kind.__module__}.{kind.__name__}": kind for kind in RECORDS}).load(file)
        entries = dict(metadata.state_dict_metadata)
        _point_at_files(metadata, located)
        tensors = {key: entry for key, entry in entries.items() if isinstance(entry, schema.TensorStorageMetadata)}
        _require_whole(tensors)
    except (InputError, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"its {located.main} is cut short or damaged ({type(error).__name__})", COPY_AGAIN) from error

    def extra_state(key: str) -> object:
        part = metadata.storage_data[schema.MetadataIndex(key)]
        with open(part.relative_path, "rb") as file:
            file.seek(part.offset)
            content = io.BytesIO(file.read(part.length))
        unpickling = pickle if allow_pickle else restricted([])
        return require_plain(key, torch.load(content, "cpu", pickle_module=unpickling, weights_only=False))

    def load(keys: Sequence[str]) -> dict[str, Any]:
        # In their stored dtypes: torch would cast to any other silently.
        wanted = {key: tensors[key] for key in keys if key in tensors}
        state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in wanted.items()}
        try:
            with warnings.catch_warnings(action="ignore"):  # that no process group is in use
                dcp.load(state, storage_reader=_Reader(metadata), no_dist=True)
        except dcp.CheckpointException as error:  # not an Exception
            cause = next(iter(error.failures.values()))[0]
            raise InputError(f"a shard is damaged ({type(cause).__name__})", COPY_AGAIN) from cause
        return state | {key: extra_state(key) for key in keys if key not in tensors}

    stored = {
        key: Stored(tuple(entry.size), str(entry.properties.dtype).removeprefix("torch."))
        for key, entry in tensors.items()
    }
    stored |= {key: Stored.of(None) for key in entries if key not in tensors and key.endswith(EXTRA_STATE)}
    ranks = len({name.removeprefix("__").partition("_")[0] for name in located.files if name != located.main})
    return Checkpoint(f"distributed, from {ranks} rank{'' if ranks == 1 else 's'}", stored, load)


def _point_at_files(metadata: schema.Metadata, located: Located) -> None:
    parts = list(metadata.storage_data.values())
    if lost := sorted({part.relative_path for part in parts} - located.files.keys()):
        raise InputError(f"it has lost a shard: {abridge(lost)}", "Copy the whole folder again, from every node.")
    sizes = {name: file.stat().st_size for name, file in located.files.items()}
    if short := sorted({part.relative_path for part in parts if part.offset + part.length > sizes[part.relative_path]}):
        raise InputError(f"a shard is cut short: {abridge(short)}", COPY_AGAIN)
    for part in parts:
        part.relative_path = str(located.files[part.relative_path])


def _require_whole(tensors: dict[str, schema.TensorStorageMetadata]) -> None:
    """Refuses a tensor that its chunks do not cover, since torch would leave the rest uninitialised."""
    for key, entry in tensors.items():
        if sum(math.prod(chunk.sizes) for chunk in entry.chunks) < math.prod(entry.size):
            raise InputError(
                f"it is one rank's shard, or a few ranks': a part of '{key}' is in none of its files",
                "Every rank must take part in torch.distributed.checkpoint.save.",
            )
