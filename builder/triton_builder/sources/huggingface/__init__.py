"""The source for a transformers model from the Hub, a folder or a URL."""

import posixpath
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_builder.core.errors import InputError, at, needs_extra
from triton_builder.sources.base import DraftRequest, Source
from triton_builder.sources.drafting.draft import Draft, model_name
from triton_builder.sources.fetcher import Fetcher
from triton_builder.spec.project import Project

if TYPE_CHECKING:
    import torch

TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
)


def has_tokenizer(files: Collection[str]) -> bool:
    """Whether these files hold a tokenizer that the tokenizers library can run."""
    return "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= set(files)


class HuggingFace(Source):
    key = "huggingface"
    requirements = ("soundfile>=0.12", "soxr>=0.3", "transformers>=5")
    beside = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json", *TOKENIZER)

    def place(self, written: str, fetcher: Fetcher) -> str:
        return fetcher.hub_unless_local(written)

    def load(self, project: Project, name: str, device: str) -> "torch.nn.Module":
        from triton_builder.sources.eager.modules import seed_generators
        from triton_builder.sources.eager.user_code import reported_as

        settings = project.spec.sources[name]
        with at(f"sources.{name}.huggingface"):
            with needs_extra("huggingface", "it"):
                from triton_builder.sources.huggingface.model import load
            with reported_as(InputError, "transformers could not load it"):
                seed_generators(project.spec.seed)
                return load(project.located[name, self.key], overwritten=bool(settings.checkpoint), **settings.args)

    def checkpoint_owner(self, module: "torch.nn.Module") -> Any:
        return module.model

    def draft(self, request: DraftRequest) -> Draft | None:
        (store, path), (folder, names) = request.opened, request.weights_folder()
        if "config.json" not in names or any(name.endswith(".nemo") for name in names):
            return None
        request.require_no_args()
        with needs_extra("huggingface", "a transformers model"):
            from triton_builder.sources.huggingface.draft import draft
        stem = posixpath.basename(path or request.place.partition("@")[0].rstrip("/"))
        name = model_name(Path(path).resolve().name if stem in (".", "..") else stem)
        written = request.place_in_spec if request.place == request.written else request.written
        return draft(store, folder, written, name, request.format or "onnx", has_tokenizer=has_tokenizer(names))
