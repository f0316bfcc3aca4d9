import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import triton_builder
from helpers import ask, config_of, levels

pytestmark = pytest.mark.examples

SMALL = Path(__file__).with_name("small_zipvoice.py")
SETTINGS = {"feat_dim": 100, "fm_decoder_dim": 16}


@pytest.fixture(scope="module")
def models(example):
    """A checkout with upstream's module names, and a model folder of each variant."""
    shutil.copy(SMALL, example)
    for module in ("models/zipvoice", "models/zipvoice_distill", "utils/scaling_converter"):
        (example / "zipvoice" / module).parent.mkdir(parents=True, exist_ok=True)
        (example / f"zipvoice/{module}.py").write_text("from small_zipvoice import *")
    code, made = runpy.run_path(str(SMALL)), {}
    for name, kind in (("zipvoice", "ZipVoice"), ("zipvoice_distill", "ZipVoiceDistill")):
        (folder := example / "models" / name).mkdir(parents=True)
        (folder / "model.json").write_text(json.dumps({"model": SETTINGS}))
        (folder / "tokens.txt").write_text("_\t0\n \t1\na\t2\n")
        made[name] = code[kind](**SETTINGS, vocab_size=3, pad_id=0).requires_grad_(False)
    torch.save({"model": made["zipvoice"].state_dict(), "epoch": 11}, example / "models/zipvoice/model.pt")
    safetensors.torch.save_model(made["zipvoice_distill"], str(example / "models/zipvoice_distill/model.safetensors"))
    return made


def test_both_variants_with_their_solvers(example, models):
    assert "zipvoice" not in sys.modules
    report = triton_builder.build(example / "builder.yaml", target="cpu", server="embedded")
    names = ["zipvoice_decoder", "distill_decoder", "zipvoice_solver", "distill_solver"]
    assert levels(report) == dict.fromkeys(names, "served")
    manifest = json.loads((report.repository / "zipvoice_decoder/manifest.json").read_text())
    assert (manifest["route"], manifest["precision"]) == ("trace", "fp16")
    assert manifest["plans"][0]["profiles"][0]["x"] == [[1, 100, 300], [2, 200, 300], [4, 3000, 300]]
    assert config_of(report.repository / "distill_decoder").max_batch_size == 4
    noise, text, speech = torch.randn(3, 2, 1500, 100)
    mask = torch.arange(1500) >= torch.tensor([[1500], [900]])
    tensors = {"noise": noise, "text_condition": text, "speech_condition": speech, "padding_mask": mask}
    with triton_builder.serve(report.repository, server="embedded") as server:
        for solver, model in zip(names[2:], models.values(), strict=True):
            for steps, scale in ((16, 0.0), (16, 1.0), (3, 1.0), (6, 1.0)):  # the last two have a time of 0.5
                settings = {"steps": torch.tensor([steps]).int(), "guidance_scale": torch.tensor([scale])}
                (got,) = ask(server, solver, "features", **tensors, **settings, t_shift=torch.tensor([0.5]))
                assert torch.allclose(got, model.sample(*tensors.values(), steps, scale, 0.5), atol=0.01)
