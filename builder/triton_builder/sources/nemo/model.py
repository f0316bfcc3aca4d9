"""Loads a .nemo file as the subnets that NeMo itself exports, with NeMo's tensor names."""

import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from nemo.core import Exportable, ModelPT, typecheck
from nemo.utils import logging as nemo_logging

from triton_builder.core.errors import InputError, suggest
from triton_builder.sources.checkpoints.contents import COPY_AGAIN
from triton_builder.sources.eager.outputs import Named
from triton_builder.system.storage.located import Located

WHOLE = "self"  # NeMo's name for the only subnet of a model that is exported in one piece
SWITCHES = {"true": True, "false": False}


def load(located: Located, export_config: Mapping[str, Any]) -> "Subnets":
    """Restores a .nemo file.

    From version 3 on, NeMo builds only its own and torch's layers, and reads weights as data.
    """
    nemo_logging.setLevel(nemo_logging.ERROR)
    _require_archive(located.path)
    model = ModelPT.restore_from(str(located.path), map_location=torch.device("cpu")).eval()
    if not isinstance(model, Exportable):
        raise InputError(f"NeMo cannot export a {type(model).__name__}")
    # NeMo takes any string for true, "False" included.
    settings = {key: SWITCHES.get(str(value).lower(), value) for key, value in export_config.items()}
    if settings.get("cache_support") and getattr(model.encoder, "att_context_size", [-1])[0] < 0:
        raise InputError("cache_support needs a model that was trained for streaming, with a limited attention context")
    model.set_export_config(settings)
    return Subnets(model)


def _require_archive(path: Path) -> None:
    try:
        with tarfile.open(path) as archive:  # gzipped before NeMo 1.7
            names = {Path(name).name for name in archive.getnames()}
    except (tarfile.TarError, EOFError) as error:
        raise InputError("it is cut short, or not a .nemo archive", COPY_AGAIN) from error
    if "model_config.yaml" not in names:
        raise InputError("it is not a whole .nemo archive: it has no model_config.yaml", COPY_AGAIN)


class Subnet(torch.nn.Module):
    def __init__(self, part: Any) -> None:
        super().__init__()
        self.part = part
        for layer in part.modules():
            if isinstance(layer, Exportable):
                layer._prepare_for_export(noreplace=True)
        part._prepare_for_export()
        self.example = tuple(part.input_module.input_example())
        # NeMo also lists inputs that it never exports, such as bypass_pre_encode. They come last.
        self.input_names: list[str] = part.input_names[: len(self.example)]
        self.output_names: list[str] = part.output_names

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        for name in inputs.keys() - self.input_names:
            hint = "it needs args: {cache_support: true}" if "cache" in name else suggest(name, self.input_names)
            raise InputError(f"this subnet takes no '{name}'; {hint}")
        if missing := [name for name in self.input_names if name not in inputs]:
            raise InputError(f"this subnet also takes {', '.join(missing)}", "triton-builder init declares them all.")
        with typecheck.disable_checks():
            function = getattr(self.part, "forward_for_export", self.part.forward)
            results = function(*(inputs[name] for name in self.input_names))
        return Named(zip(self.output_names, results if isinstance(results, tuple) else (results,), strict=False))


class Subnets(torch.nn.Module):
    """Holds each subnet as an attribute, such as `encoder` or `decoder_joint`. A one-piece model is called directly."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        vars(model).pop("training_step", None)  # a wrapper that cannot be copied, as a lower precision needs
        type(model)._jit_is_scripting = True  # or Lightning raises when tracing looks at `trainer`
        self.subnets = {name: Subnet(model.get_export_subnet(name)) for name in model.list_export_subnets()}
        for name, subnet in self.subnets.items():
            self.add_module("whole" if name == WHOLE else name, subnet)

    def forward(self, **inputs: torch.Tensor) -> Any:
        if WHOLE not in self.subnets:
            raise InputError(f"NeMo exports this model in parts: set 'module' to {' or '.join(self.subnets)}")
        return self.subnets[WHOLE](**inputs)
