"""The source for a TorchScript or ONNX file, which holds a model's code as well as its weights."""

from pathlib import Path
from typing import TYPE_CHECKING

from triton_builder.sources.base import DraftRequest, Source
from triton_builder.sources.drafting.draft import Block, Draft, model_name
from triton_builder.spec.project import Project

if TYPE_CHECKING:
    import torch


class ExportedFile(Source):
    key = "checkpoint"

    def load(self, project: Project, name: str, device: str) -> "torch.nn.Module":
        from triton_builder.sources.exported.model import load_program

        return load_program(project.located[name, self.key], device)

    def draft(self, request: DraftRequest) -> Draft:
        from triton_builder.sources.drafting import from_module
        from triton_builder.sources.eager.modules import ready
        from triton_builder.sources.exported.model import load_program

        request.require_no_args()
        located = request.located
        name, form = model_name(Path(located.main).stem), "onnx" if located.is_onnx else "torchscript"
        source = Block(checkpoint=request.place_in_spec)
        return from_module.draft(ready(load_program(located)), source, name, request.format or form)
