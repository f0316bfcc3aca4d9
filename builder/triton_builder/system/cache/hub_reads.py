"""Finds out which revisions on the Hugging Face Hub a factory loaded, from the files that it opened."""

import os
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from triton_builder.system.cache.facts import as_prefixes


@dataclass
class HubReads:
    own_paths: list[str] = field(default_factory=list)  # prefixes of what huggingface_hub keeps for itself
    commits: dict[str, str] = field(default_factory=dict)  # by repository
    facts: dict[str, str] = field(default_factory=dict)  # the commit of each branch or tag that was followed


def hub_reads(opened: Collection[str]) -> HubReads:
    if "huggingface_hub" not in sys.modules:
        return HubReads()
    from huggingface_hub import constants, scan_cache_dir

    reads = HubReads([constants.HF_TOKEN_PATH])
    folders = {parent for path in {os.path.dirname(path) for path in opened} for parent in Path(path, "_").parents}
    # A factory may name a cache of its own, which the library marks as one.
    caches = [one for one in folders if one == Path(constants.HF_HUB_CACHE) or os.path.isfile(one / "CACHEDIR.TAG")]
    for cache in filter(os.path.isdir, caches):
        for repository in scan_cache_dir(cache).repos:
            places = as_prefixes({repository.repo_path, cache / repository.repo_path.name})  # with and without links
            reads.own_paths += places
            inside = {path.removeprefix(place) for path in opened for place in places if path.startswith(place)}
            for revision in repository.revisions:
                snapshot = f"{revision.snapshot_path.relative_to(repository.repo_path)}/"
                if any(path.startswith(snapshot) for path in inside):
                    reads.commits[repository.repo_id] = revision.commit_hash
                for name in [name for name in revision.refs if any(path.endswith(f"/{name}") for path in inside)]:
                    reads.facts[f"hub:{repository.repo_type}s/{repository.repo_id}@{name}"] = revision.commit_hash
    return reads
