"""Seeded contracts and models. A sound one builds; a faulty one is repaired or refused, and never published wrong."""

import random
import runpy

import pytest
import torch
import yaml

from helpers import export, load
from triton_builder import CheckError

STEPS = [
    "h = self.fc(h).tanh()",
    "h = self.norm(h)",
    "h = h + h.mean(1, keepdim=True)",
    "h = h + h.cumsum(1) / 64",
    "h = (h @ h.transpose(1, 2) / 8).softmax(-1) @ h + h",
    "h = h + torch.arange(h.shape[1], device=h.device).float().sin()[:, None]",
    "h = self.conv(h.transpose(1, 2)).transpose(1, 2)",
    "h = h * gain[:, None, None]",
]
# n is one of the dim's sizes, and not the one that the model is exported at.
FAULTS = {
    "threshold": "if h.shape[1] {side} {n}: h = h + 1",
    "one size": "if h.shape[1] == {n}: h = h + 1",
    "one size, unseen": "if int(h.shape[1]) == {n}: h = h + 1",
    "remainder": "if h.shape[1] % 1009 == {n}: h = h + 1",
    "baked size": "h = h + float(h.shape[1]) / 10",
    "baked batch": "h = h + len(h)",
    "baked value": "h = h + h.abs().mean().item()",
    "rare value": "if x.max() > 20: h = h + 1",
    "rare value, unseen": "if x.max().item() > 20: h = h + 1",
    "clamped value": "h = h + max(20.0, float(x.max())) / 20",
    "rare sign": "if (x >= 0).all(): h = h + 1",
    "mixed rows": "h = h + h.roll(1, 0)",
}
MODEL = """
import torch

def one():
    {one}

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = torch.nn.Linear({width}, {width}), torch.nn.LayerNorm({width})
        self.conv = torch.nn.Conv1d({width}, {width}, 3, padding=1)

    def forward(self, x, gain):
        h = x * one()
        {body}
        return {result}
"""


def generate(folder, seed, fault=None):
    rng = random.Random(f"{seed} {fault}")
    step, low, width = rng.choice([1, 1, 2, 3]), rng.randint(1, 5), rng.choice([3, 4, 7])
    sizes = range(low, low + step * rng.randint(8, 40), step)
    opt, n = rng.sample(sizes[1:], 2)
    body = rng.sample(STEPS, 3)
    if fault:
        body.append(FAULTS[fault].format(n=n, side=">=" if n > opt else "<="))
    code = MODEL.format(
        width=width,
        one="return 1" if seed % 2 else "return next(iter({1}))",  # every other model cannot be scripted
        body="\n        ".join(body),
        result=rng.choice(["h", "h, h.amax(1)", "{'y': h, 'total': (h * h).sum((1, 2))}"]),
    )
    dims = {"batch": {"max": rng.randint(2, 6)}, "seq": {"min": low, "opt": opt, "max": sizes[-1], "step": step}}
    inputs = {
        "x": {"dtype": "float32", "shape": ["batch", "seq", width]},
        "gain": {"dtype": "float32", "shape": ["batch"]},
    }
    model = {"source": "net", "format": rng.choice(["torchscript", "onnx"]), "opset": 17, "inputs": inputs}
    spec = {"seed": seed, "sources": {"net": {"factory": "model.py:Net"}}, "dims": dims, "models": {"m": model}}
    (folder / "model.py").write_text(code)
    (folder / "builder.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    torch.manual_seed(seed)
    module = runpy.run_path(str(folder / "model.py"))["Net"]().eval()
    batches = range(1, dims["batch"]["max"] + 1)
    probes = [torch.randn(rng.choice(batches), size, width) for size in sizes]
    return module, [*probes, probes[3].abs(), probes[3] + 30]


def assert_right(entry, module, probes):
    artifact = load(entry)
    for x in probes:
        gain = torch.randn(len(x))
        want, got = torch.utils._pytree.tree_leaves(module(x, gain)), artifact(x, gain)
        torch.testing.assert_close(list(got), want, rtol=1e-3, atol=1e-3)
        if entry.record.unbatchable is None:
            torch.testing.assert_close(artifact(x[-1:], gain[-1:])[0], got[0][-1:], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_sound_models_build(tmp_path, seed):
    module, probes = generate(tmp_path, seed)
    entry = export(tmp_path / "builder.yaml")
    assert (entry.record.route, entry.record.unbatchable) == ("trace", None)
    assert_right(entry, module, probes)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_models_are_repaired_or_refused(tmp_path, fault, seed):
    module, probes = generate(tmp_path, seed, fault)
    try:
        entry, refusal = export(tmp_path / "builder.yaml"), None
    except CheckError as error:
        refusal = error.message
    if refusal:
        assert "model.py:18" in refusal, "it must name the line of the fault"
    else:
        assert_right(entry, module, probes)
