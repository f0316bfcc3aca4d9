"""Says what a checkpoint holds, without reading its tensors or running its code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_builder.core.contract import Frozen
from triton_builder.core.errors import at, machine_errors
from triton_builder.core.s3_settings import s3_settings
from triton_builder.sources.checkpoints.formats import open_checkpoint
from triton_builder.sources.checkpoints.keys import ema_prefixes
from triton_builder.sources.checkpoints.summary import Group, groups_of
from triton_builder.sources.fetcher import Fetcher, freshness_of
from triton_builder.system.cache.locking import using_cache
from triton_builder.system.cache.store import Cache, cache_folder


class Key(Frozen):
    name: str
    shape: list[int]
    dtype: str


class Inspection(Frozen):
    checkpoint: str
    layout: str
    files: int
    bytes: int
    sha256: str
    ema: list[str]  # its prefixes
    groups: list[Group]
    keys: list[Key]
    not_run: list[str]


@machine_errors()
@using_cache()
def inspect(
    checkpoint: str | os.PathLike[str],
    *,
    s3: Mapping[str, Any] | None = None,
    offline: bool = False,
    refresh: bool = False,
) -> Inspection:
    """Describes a checkpoint. One at a URL is downloaded into the cache, where a build will find it."""
    cache = Cache(cache_folder())
    fetcher = Fetcher(Path.cwd(), s3_settings(s3), cache, freshness_of(offline=offline, refresh=refresh))
    located = fetcher.locate(fetcher.hub_unless_local(os.fspath(checkpoint)))
    cache.digests.save()
    with at(located.origin):
        opened = open_checkpoint(located)
    ema = ema_prefixes(opened.tensors)
    return Inspection(
        checkpoint=located.origin,
        layout=opened.layout,
        files=len(located.files),
        bytes=sum(file.stat().st_size for file in located.files.values()),
        sha256=located.sha256,
        ema=ema,
        groups=groups_of(opened.tensors, ema),
        keys=[Key(name=name, shape=list(entry.shape), dtype=entry.dtype) for name, entry in opened.tensors.items()],
        not_run=opened.not_run,
    )
