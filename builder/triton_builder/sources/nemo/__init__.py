"""The source for a .nemo file."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_builder.core.errors import InputError, at, needs_extra
from triton_builder.sources.base import DraftRequest, Source
from triton_builder.sources.drafting.draft import Block, Draft, model_name
from triton_builder.spec.project import Project
from triton_builder.system.storage.located import Located

if TYPE_CHECKING:
    from triton_builder.sources.nemo.model import Subnets


class Nemo(Source):
    key = "nemo"
    requirements = ("nemo-toolkit[asr]>=3",)

    def load(self, project: Project, name: str, device: str) -> "Subnets":
        return _load(project.located[name, self.key], project.spec.sources[name].args)

    def checkpoint_owner(self, module: Any) -> Any:
        return module.model

    def draft(self, request: DraftRequest) -> Draft | None:
        if not request.located.main.endswith(".nemo"):
            return None
        subnets = _load(request.located, request.args)
        from triton_builder.sources.nemo.draft import draft

        source = Block(nemo=request.place_in_spec, **{"args": dict(request.args)} if request.args else {})
        return draft(subnets, source, model_name(Path(request.located.main).stem), request.format or "onnx")


def _load(located: Located, export_config: Mapping[str, Any]) -> "Subnets":
    from triton_builder.sources.eager.user_code import reported_as

    with at(located.origin):
        with needs_extra("nemo", "it"):
            from triton_builder.sources.nemo.model import load
        with reported_as(InputError, "NeMo could not load it"):
            return load(located, export_config)
