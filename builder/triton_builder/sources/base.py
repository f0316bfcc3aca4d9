"""Defines the interface that every kind of source implements."""

import functools
import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from triton_builder.core.errors import InputError
from triton_builder.sources.checkpoints.layouts import WEIGHTS, final_folder
from triton_builder.sources.drafting.draft import Draft
from triton_builder.sources.fetcher import Fetcher
from triton_builder.spec.project import Project
from triton_builder.system.storage.located import Located
from triton_builder.system.storage.store import Store

if TYPE_CHECKING:
    import torch


class Source(Protocol):
    """A kind of source. Importing one must not import torch, since even an up-to-date build asks it for its files."""

    key: str  # selects it in a spec, and holds the place of its files or its code
    requirements: Sequence[str] = ()  # what it needs from pip
    runs_user_code: bool = False

    def beside(self, store: Store, folder: str) -> dict[str, Path]:
        """Fetches what else it needs from the folder of its weights."""
        return {}

    def place(self, written: str, fetcher: Fetcher) -> str | None:
        """Returns the path or URL of the source's files, or None if its key names no files."""
        return written

    def load(self, project: Project, name: str, device: str) -> "torch.nn.Module":
        """Returns the module, before any `checkpoint` is loaded into it."""

    def checkpoint_owner(self, module: "torch.nn.Module") -> Any:
        """Returns the part of the module that a `checkpoint` was saved from."""
        return module

    def origin(self, project: Project, name: str) -> str:
        """Returns the source's name as a manifest records it."""
        return project.located[name, self.key].origin

    def draft(self, request: "DraftRequest") -> Draft | None:
        """Drafts a spec, or returns None if the request names another kind of source."""


@dataclass(frozen=True)
class DraftRequest:
    """The arguments that the user gave to `init`."""

    written: str
    fetcher: Fetcher
    folder: Path  # of the spec
    format: str | None
    args: Mapping[str, Any]

    @functools.cached_property
    def place(self) -> str:
        return self.fetcher.hub_unless_local(self.written)

    @functools.cached_property
    def opened(self) -> tuple[Store, str]:
        return self.fetcher.open(self.place)

    @functools.cached_property
    def located(self) -> Located:
        """Downloads the weights."""
        return self.fetcher.locate(self.place)

    @property
    def place_in_spec(self) -> str:
        return relative_to_spec(self.folder, self.place)

    def weights_folder(self) -> tuple[str, list[str]]:
        """Returns the weights folder's path in the store and its entries, without a download.

        There are no entries if the request names a file.
        """
        store, path = self.opened
        if path.endswith(WEIGHTS):
            return posixpath.dirname(path), []
        return (folder := final_folder(store, path)), store.names(folder)

    def require_no_args(self) -> None:
        if self.args:
            raise InputError("--arg goes with a factory or a .nemo file")


def relative_to_spec(folder: Path, written: str) -> str:
    return written if "://" in written or written.startswith(("/", "~")) else os.path.relpath(written, folder.resolve())
