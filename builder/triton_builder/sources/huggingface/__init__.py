"""The source for a transformers model from the Hub, a folder or a URL."""

import dataclasses
import importlib.util
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_builder.core.errors import InputError, at, needs_extra
from triton_builder.sources.base import DraftRequest, Source
from triton_builder.sources.checkpoints.layouts import WEIGHTS
from triton_builder.sources.drafting.draft import Draft
from triton_builder.sources.fetcher import Fetcher
from triton_builder.sources.huggingface.files import ADAPTER, small_files
from triton_builder.spec.project import Project
from triton_builder.system.storage.store import Store

if TYPE_CHECKING:
    import torch


class HuggingFace(Source):
    key = "huggingface"
    requirements = ("pillow>=10", "transformers>=5")

    def beside(self, store: Store, folder: str) -> dict[str, Path]:
        return small_files(store, folder)

    def place(self, written: str, fetcher: Fetcher) -> str:
        return fetcher.hub_unless_local(written)

    def load(self, project: Project, name: str, device: str) -> "torch.nn.Module":
        from triton_builder.sources.eager.modules import seed_generators
        from triton_builder.sources.eager.user_code import reported_as

        settings = project.spec.sources[name]
        with at(f"sources.{name}.huggingface"):
            with needs_extra("huggingface", "it"):
                from triton_builder.sources.huggingface.model import load
            adapter = None
            if located := project.located.get((name, "adapter")):
                from triton_builder.sources.huggingface.adapters import Adapter

                adapter = Adapter(located)
            with reported_as(InputError, "transformers could not load it"):
                seed_generators(project.spec.seed)
                return load(
                    project.located[name, self.key], adapter, overwritten=bool(settings.checkpoint), **settings.args
                )

    def checkpoint_owner(self, module: "torch.nn.Module") -> Any:
        return module.model

    def draft(self, request: DraftRequest) -> Draft | None:
        request = dataclasses.replace(request, written=_timm_id(request.written)) if _may_be_timm(request) else request
        names = request.weights_folder()[1]
        if not {"config.json", ADAPTER[0]} & set(names) or any(name.endswith(".nemo") for name in names):
            return None
        request.require_no_args()
        with needs_extra("huggingface", "a transformers model"):
            from triton_builder.sources.huggingface.draft import draft
        return draft(request)


def _may_be_timm(request: DraftRequest) -> bool:
    is_name = re.fullmatch(r"(timm/)?\w+(\.\w+)?", request.written) and not os.path.lexists(request.written)
    return bool(is_name and not request.written.endswith(WEIGHTS) and importlib.util.find_spec("timm"))


def _timm_id(written: str) -> str:
    """Returns the Hub id of a model that timm knows by this name, or else the name as it is."""
    import timm

    name = written.removeprefix("timm/")
    if not (timm.is_model(name) and ("." not in name or name in timm.list_pretrained())):
        return written
    settings = timm.get_pretrained_cfg(name)
    return str((settings and settings.hf_hub_id) or written)
