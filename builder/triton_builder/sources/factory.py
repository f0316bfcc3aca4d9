"""The source for a factory: a class or function of the user's that returns the module."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from triton_builder.core.errors import InputError, at
from triton_builder.sources.base import DraftRequest, Source, relative_to_spec
from triton_builder.sources.drafting.draft import Block, Draft, model_name
from triton_builder.sources.fetcher import Fetcher
from triton_builder.spec.project import Project
from triton_builder.spec.sources import file_of

if TYPE_CHECKING:
    import torch

FACTORY = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_][\w.]*")


class Factory(Source):
    key = "factory"
    runs_user_code = True

    def place(self, written: str, fetcher: Fetcher) -> None:
        """Returns None, since the cache's watcher records which files the code imports and reads."""

    def load(self, project: Project, name: str, device: str) -> "torch.nn.Module":
        from triton_builder.sources.eager.modules import call_factory

        settings = project.spec.sources[name]
        with at(f"sources.{name}.factory"):
            return call_factory(project.folder, str(settings.factory), settings.args, project.spec.seed)

    def origin(self, project: Project, name: str) -> str:
        factory = str(project.spec.sources[name].factory)
        return os.path.basename(factory) if factory.startswith(("/", "~")) else factory

    def draft(self, request: DraftRequest) -> Draft | None:
        function = request.written
        if not FACTORY.fullmatch(function):
            if function.endswith(".py"):
                raise InputError(f"{function} is a file, and a factory is a name in one", f"Write {function}:NAME.")
            return None
        from triton_builder.sources.drafting import from_module
        from triton_builder.sources.eager.modules import call_factory, ready

        location, _, attribute = function.rpartition(":")
        written = f"{relative_to_spec(request.folder, location)}:{attribute}" if file_of(function) else function
        source = Block(factory=written, **{"args": dict(request.args)} if request.args else {})
        import_path = list(sys.path)
        sys.path.insert(0, str(request.folder.resolve()))  # as in a build
        try:
            module = ready(call_factory(Path.cwd(), function, request.args, seed=0).float())
            return from_module.draft(module, source, model_name(attribute), request.format or "torchscript")
        finally:
            sys.path[:] = import_path
