"""Builds ZipVoice from a model folder. `zipvoice` is your own checkout, on PYTHONPATH."""

import json
from pathlib import Path

import torch
from torch import Tensor
from zipvoice.models import zipvoice, zipvoice_distill
from zipvoice.utils.scaling_converter import convert_scaled_to_non_scaled

MOST_FRAMES = 3000


class ZipVoice(torch.nn.Module):
    def __init__(self, folder: str, distilled: bool = False) -> None:
        super().__init__()
        settings = json.loads(Path(folder, "model.json").read_text())["model"]
        # Read here, because upstream's tokenizers import lhotse. A token may be a space.
        lines = Path(folder, "tokens.txt").read_text(encoding="utf-8").rstrip("\n").split("\n")
        ids = dict(line.rsplit("\t", 1) for line in lines)
        kind = zipvoice_distill.ZipVoiceDistill if distilled else zipvoice.ZipVoice
        self.model = kind(**settings, vocab_size=len(ids), pad_id=int(ids["_"]))

    def forward(
        self,
        noise: Tensor,
        text_condition: Tensor,
        speech_condition: Tensor,
        padding_mask: Tensor,
        steps: Tensor,
        guidance_scale: Tensor,
        t_shift: Tensor,
    ) -> Tensor:
        settings = {"num_step": int(steps), "guidance_scale": float(guidance_scale), "t_shift": float(t_shift)}
        return self.model.solver.sample(noise, text_condition, speech_condition, padding_mask, **settings)


def for_export(decoder: torch.nn.Module) -> torch.nn.Module:
    """Without this, a trace keeps position tables that end at 1000 frames.

    Upstream compiles them, which puts a branch and a change of dtype into the graph. Growing them beforehand is
    simpler, and if the spec's frames ever exceed MOST_FRAMES, the checks say so.
    """
    tables = {name: layer for name, layer in decoder.named_modules() if hasattr(layer, "extend_pe")}
    convert_scaled_to_non_scaled(decoder, inplace=True, is_onnx=True)
    for name, table in tables.items():
        table.extend_pe(torch.zeros(MOST_FRAMES))
        decoder.set_submodule(name, table)
    return decoder
